// The disk tier's format: one file for each block, named after its key.
//
// A file is a header and then the block's bytes. The header holds a magic word, the format's
// version, the key, the number of bytes, and a checksum of all that and the bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "kvcache/block.h"

namespace tessera {

inline constexpr size_t kBlockHeaderBytes = 80;

std::string block_file_name(const BlockKey& key);
std::optional<BlockKey> parse_block_file_name(std::string_view name);  // Only what the above gives.
bool is_unfinished_block_file(std::string_view name);

// A block's bytes, in order.
using BlockPieces = std::vector<std::span<std::byte>>;

// The file appears whole or not at all, and only its owner can read it.
std::error_code write_block_file(const std::filesystem::path& folder, const BlockKey& key,
                                 const BlockPieces& pieces);
// False unless the file is this user's, and just what write_block_file() makes of such a block.
bool read_block_file(const std::filesystem::path& folder, const BlockKey& key,
                     const BlockPieces& pieces);

}  // namespace tessera
