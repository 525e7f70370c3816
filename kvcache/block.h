// Blocks: the units in which the KV cache leaves the devices and comes back.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "kernels/device/block_kind.h"
#include "kvcache/digest.h"

namespace tessera {

// A page, a window page or a state slot, over all layers and devices.
struct Block {
  BlockKind kind = BlockKind::kPage;
  int index = 0;
};

// Names a node of the prefix tree by its contents, wherever they are kept.
struct NodeKey {
  Digest digest{};  // Of its tokens and its parent's key. The root's is of the model and the salt.
  int decoded = 0;  // As in PageKey.

  std::strong_ordering operator<=>(const NodeKey& other) const {
    const int order = std::memcmp(digest.data(), other.digest.data(), digest.size());
    return order != 0 ? order <=> 0 : decoded <=> other.decoded;
  }
  bool operator==(const NodeKey&) const = default;
};

// A node's page, the window page of the same tokens, or the state after them.
struct BlockKey {
  BlockKind kind = BlockKind::kPage;
  NodeKey node;

  auto operator<=>(const BlockKey&) const = default;
};

// A place in an order of eviction, in which the least goes first. Of what was used at the same
// time that is the deepest, as a page is of no use without those before it.
struct Recency {
  int64_t time = 0;
  int depth = 0;

  std::strong_ordering operator<=>(const Recency& other) const {
    return time != other.time ? time <=> other.time : other.depth <=> depth;
  }
  bool operator==(const Recency&) const = default;
};

// In host memory a block is a list of chunks of one size, so that all kinds share one pool.
using Chunks = std::vector<std::byte*>;

struct BlockSizes {
  PerKind<size_t> bytes;
  size_t chunk = 1;

  size_t chunks(BlockKind kind) const { return (bytes[kind] + chunk - 1) / chunk; }
};

}  // namespace tessera
