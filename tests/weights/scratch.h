// Files for tests to read.
#pragma once

#include <doctest/doctest.h>

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>

namespace tessera::test {

class ScratchFolder {
 public:
  ScratchFolder() {
    std::string name = std::filesystem::temp_directory_path() / "tessera-XXXXXX";
    REQUIRE(mkdtemp(name.data()) != nullptr);
    path_ = name;
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }

  std::filesystem::path write(const std::string& name, std::string_view bytes) const {
    std::ofstream(path_ / name, std::ios::binary) << bytes;
    return path_ / name;
  }

 private:
  std::filesystem::path path_;
};

// Zeros of the same length, as `dd conv=notrunc` writes them.
inline void overwrite_in_place(const std::filesystem::path& path) {
  const auto before = std::filesystem::last_write_time(path);
  const std::string zeros(std::filesystem::file_size(path), '\0');
  while (std::filesystem::last_write_time(path) == before) {  // The file system's clock is coarse.
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    std::ofstream(path, std::ios::binary | std::ios::in) << zeros;
  }
}

// Zeros of the same length, as `mv` puts them there.
inline void replace_by_rename(const std::filesystem::path& path) {
  const std::filesystem::path other = path.string() + ".new";
  std::ofstream(other, std::ios::binary) << std::string(std::filesystem::file_size(path), '\0');
  std::filesystem::rename(other, path);
}

template <typename T>
std::string bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// As both formats store a string: its length first.
inline std::string counted(const std::string& text) {
  return bytes_of(uint64_t{text.size()}) + text;
}

// The one-line message that `action` throws, or "accepted".
template <typename Action>
doctest::String refusal_of(const Action& action) {
  try {
    action();
  } catch (const std::runtime_error& error) {
    CHECK(std::string_view(error.what()).find('\n') == std::string_view::npos);
    return error.what();
  }
  return "accepted";
}

}  // namespace tessera::test
