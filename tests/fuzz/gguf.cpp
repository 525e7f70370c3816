// The input is a GGUF file.
#include "tests/fuzz/weights.h"

void tessera::fuzz::test_one(std::string_view input) {
  const std::filesystem::path path = write_file("model.gguf", input);
  const std::optional<FileContents> whole = check_weights(read_gguf, path);

  // The hub client reads the header alone, as it arrives, and must not refuse a file that is good.
  const auto first = [&](uint64_t bytes) {
    require(bytes <= input.size());
    return input.substr(0, bytes);
  };
  try {
    const FileContents header = read_gguf_headers({{path, input.size(), first}});
    require(!whole || header.tensors.size() == whole->tensors.size());
  } catch (const std::runtime_error&) {
    require(!whole);
  }
}
