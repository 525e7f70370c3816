#include "weights/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <tuple>

#include "weights/mapping.h"

namespace tessera {

std::string quote(std::string_view text) {
  constexpr size_t kLongest = 120;
  return fmt::format("{:?}{}", text.substr(0, kLongest), text.size() > kLongest ? "..." : "");
}

std::string expand_tilde(const std::string& path) {
  const char* const home = std::getenv("HOME");
  return home != nullptr && *home != '\0' && path.starts_with("~/") ? home + path.substr(1) : path;
}

std::string format_bytes(uint64_t bytes) {
  const auto value = static_cast<double>(bytes);
  if (value >= 0x1p30) return fmt::format("{:.2f} GiB", value / 0x1p30);
  if (value >= 0x1p20) return fmt::format("{:.1f} MiB", value / 0x1p20);
  if (value >= 0x1p10) return fmt::format("{:.1f} KiB", value / 0x1p10);
  return fmt::format("{} B", bytes);
}

struct MappedFile::Descriptor {
  explicit Descriptor(const std::filesystem::path& path)
      : number(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
    if (number < 0 || fstat(number, &at_open) != 0)
      throw std::system_error(errno, std::generic_category());
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(number); }

  // A write sets the modification time before it changes any byte. The change time would not do,
  // since renaming and deleting set it too.
  bool modified() const {
    const auto version = [](const struct stat& status) {
      return std::tuple(status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
    };
    struct stat now{};
    return fstat(number, &now) == 0 && version(now) != version(at_open);
  }

  int number;
  struct stat at_open{};
};

MappedFile::MappedFile(const std::filesystem::path& path) try : path_(path) {
  std::ignore = std::filesystem::file_size(path);  // Throws for a pipe, where open() would wait.
  descriptor_ = std::make_shared<Descriptor>(path);
  map();
} catch (const std::system_error& error) {
  if (error.code() == std::errc::not_supported)
    refuse(path, "this is a pipe or a device, not a file");
  refuse(path, "cannot be read: {}", error.code().message());
}

void MappedFile::map() {
  if (descriptor_->at_open.st_size == 0) return;
  mapping_ = std::make_shared<Mapping>(descriptor_->number, descriptor_->at_open.st_size);
  bytes_ = mapping_->bytes();
}

void MappedFile::require_unchanged() const {
  if (descriptor_->modified())
    refuse(path_, "the file was modified while in use; restart, and next time replace it with mv");
  if (mapping_ && mapping_->faulted())
    refuse(path_, "cannot be read: the file system failed to deliver a part of it");
}

MappedFile MappedFile::map_again() const try {
  MappedFile again = *this;
  again.map();
  return again;
} catch (const std::system_error& error) {
  refuse(path_, "cannot be read: {}", error.code().message());
}

std::string read_text(const std::filesystem::path& path) {
  const MappedFile file(path);
  std::string_view raw = file.text();
  if (raw.starts_with("\xEF\xBB\xBF")) raw.remove_prefix(3);
  std::string text;
  text.reserve(raw.size());
  for (size_t i = 0; i < raw.size(); ++i)
    if (!raw.substr(i).starts_with("\r\n")) text += raw[i];
  file.require_unchanged();
  return text;
}

}  // namespace tessera
