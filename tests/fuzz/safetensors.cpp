// The input is a safetensors file or, so that its length need not be guessed, the JSON header of
// one, which also serves as the folder's index and configuration.
#include <cstdint>

#include "tests/fuzz/weights.h"

void tessera::fuzz::test_one(std::string_view input) {
  const bool json = input.starts_with('{');
  const bool indexed = input.find("weight_map") != std::string_view::npos;
  const uint64_t length = input.size();
  std::string file(input);
  if (json) {
    file.insert(0, reinterpret_cast<const char*>(&length), sizeof length);
    file.append(256, '\0');
  }
  const auto folder = write_file("config.json", json ? input : "{}").parent_path();
  std::filesystem::remove(folder / "model.safetensors");
  if (indexed) write_file("model.safetensors.index.json", input);
  write_file(indexed ? "shard" : "model.safetensors", file);
  check_weights(read_safetensors, folder);
}
