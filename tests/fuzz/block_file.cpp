// The names and contents of the files in the prompt cache's folder.
#include "kvcache/tiers/block_file.h"

#include <algorithm>
#include <string>

#include "tests/fuzz/fuzz.h"

namespace tessera::fuzz {

void test_one(std::string_view input) {
  const std::optional<BlockKey> named = parse_block_file_name(input);
  require(!named || block_file_name(*named) == input);

  const BlockKey key = named.value_or(BlockKey{});
  const std::string name = block_file_name(key);
  std::string block(input.size() - std::min(input.size(), kBlockHeaderBytes), '\0');
  const BlockPieces pieces = {std::as_writable_bytes(std::span(block))};
  const std::filesystem::path folder = write_file(name, input).parent_path();
  const bool accepted = read_block_file(folder, key, pieces);

  // Only what would have been written is accepted, and no change to that.
  require(!write_block_file(folder, key, pieces));
  const std::string sound = read_file(folder / name);
  require(accepted == (sound == input));
  std::string changed = sound;
  for (size_t i = 0; i + 1 < input.size(); i += 2)
    changed[static_cast<uint8_t>(input[i]) % changed.size()] = input[i + 1];
  write_file(name, changed);
  require(read_block_file(folder, key, pieces) == (changed == sound));
  std::filesystem::remove(folder / name);
}

}  // namespace tessera::fuzz
