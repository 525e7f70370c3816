#include "weights/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>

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

MappedFile::MappedFile(const std::filesystem::path& path) : path_(path) {
  const auto fail = [&](std::error_code error) {
    refuse(path, "cannot be read: {}", error.message());
  };
  std::error_code error;
  size_ = std::filesystem::file_size(path, error);
  if (error == std::errc::not_supported) refuse(path, "this is a pipe or a device, not a file");
  if (error) fail(error);
  if (size_ == 0) return;

  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail({errno, std::generic_category()});
  void* address = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
  error = {errno, std::generic_category()};
  close(descriptor);
  if (address == MAP_FAILED) fail(error);
  data_.reset(static_cast<uint8_t*>(address), [size = size_](uint8_t* at) { munmap(at, size); });
}

std::string read_text(const std::filesystem::path& path) {
  const MappedFile file(path);
  std::string_view raw = file.text();
  if (raw.starts_with("\xEF\xBB\xBF")) raw.remove_prefix(3);
  std::string text;
  text.reserve(raw.size());
  for (size_t i = 0; i < raw.size(); ++i)
    if (!raw.substr(i).starts_with("\r\n")) text += raw[i];
  return text;
}

}  // namespace tessera
