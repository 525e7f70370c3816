// Reading files, and saying what is wrong with them.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace tessera {

// Throws "PATH: cause".
template <typename... Args>
[[noreturn]] void refuse(const std::filesystem::path& path, fmt::format_string<Args...> cause,
                         Args&&... args) {
  throw std::runtime_error(path.string() + ": " + fmt::format(cause, std::forward<Args>(args)...));
}

// Somebody else's text made fit for a one-line message: in quotes, escaped and cut short.
std::string quote(std::string_view text);

// A tilde is still there if the path came from a .env file or a unit file, or follows an "=".
std::string expand_tilde(const std::string& path);

// "3.25 GiB"
std::string format_bytes(uint64_t bytes);

class Mapping;

// A whole file, mapped read-only. Copies share the mapping.
//
// The bytes follow the file if it is overwritten in place, and may turn to zeros if it is
// truncated, so call require_unchanged() between reading them and relying on them. Renaming,
// replacing or deleting the file changes nothing.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  std::span<const uint8_t> bytes() const { return bytes_; }
  std::string_view text() const {
    return {reinterpret_cast<const char*>(bytes_.data()), bytes_.size()};
  }

  void require_unchanged() const;  // One system call.
  // A second mapping of the same file, whatever its path names by now.
  MappedFile map_again() const;

 private:
  struct Descriptor;

  void map();

  std::filesystem::path path_;
  std::shared_ptr<const Descriptor> descriptor_;
  std::shared_ptr<const Mapping> mapping_;  // Null if the file is empty.
  std::span<const uint8_t> bytes_;
};

// Without a byte order mark, and with "\n" for "\r\n".
std::string read_text(const std::filesystem::path& path);

}  // namespace tessera
