#include "tests/fuzz/fuzz.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iterator>

namespace tessera::fuzz {
namespace {

namespace fs = std::filesystem;

struct Scratch {
  Scratch() { fs::create_directory(path); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  fs::path path = fs::temp_directory_path() / fmt::format("tessera-fuzz-{}", getpid());
};

}  // namespace

void require(bool property, std::source_location where) {
  if (property) return;
  fmt::print(stderr, "{}:{}: the property does not hold\n", where.file_name(), where.line());
  std::abort();
}

std::string read_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  require(file.is_open());
  return {std::istreambuf_iterator<char>(file), {}};
}

fs::path write_file(const std::string& name, std::string_view bytes) {
  static const Scratch scratch;
  fs::remove(scratch.path / name);  // Overwriting makes some file systems flush.
  std::ofstream(scratch.path / name, std::ios::binary) << bytes;
  return scratch.path / name;
}

}  // namespace tessera::fuzz

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tessera::fuzz::test_one({reinterpret_cast<const char*>(data), size});
  return 0;
}
