// What the CPU's and the GPU's versions of block selection share.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/attention/images.h"
#include "kernels/sparse_attention/block_ops.h"
#include "kernels/sparse_attention/pooling.h"

namespace tessera {

// The scores and the choice of the best are those of SelectRowsOp, with every weight 1.
static_assert(kPooledKeySize == kIndexHeadSize);

// Two columns of a head. The first `rotated / 2` pairs get RoPE, and the others are only
// neighbours.
struct ColumnPair {
  int first, second;
  bool rotates;
};

constexpr ColumnPair column_pair(int index, int rotated) {
  if (2 * index < rotated) return {index, index + rotated / 2, true};
  return {2 * index, 2 * index + 1, false};
}

// The position by which a pair rotates. For M-RoPE, BlockIndexer::frequencies is followed by the
// RopeSections' rows and columns, as floats. They are read only for the tokens of an image.
constexpr int rope_position(const BlockIndexer& indexer, RopeIndex index, int pair) {
  if (index.row == index.time && index.column == index.time) return index.time;
  const float* sections = indexer.frequencies + indexer.rotated / 2;
  return index.of_pair(pair, {static_cast<int>(sections[0]), static_cast<int>(sections[1])});
}

// PoolKeysOp's state, and its snapshot for a draft. A block's key rotates as its first token does,
// which may lie in an image that the span that completes the block knows nothing of.
struct OpenBlock {
  float sum[kPooledKeySize];
  RopeIndex start;
  int32_t padding;  // To a multiple of 16 bytes.
};
static_assert(offsetof(OpenBlock, start) == BlockIndexer::state_bytes());

// How SelectBlocksOp divides its workspace.
struct SelectionWorkspace {
  SelectionWorkspace(const BlockIndexer& indexer, size_t tokens, void* workspace)
      : queries(workspace),
        blocks(static_cast<int32_t*>(workspace) + tokens * indexer.heads * kPooledKeySize),
        block_counts(blocks + tokens * indexer.top),
        rows(block_counts + tokens),
        counts(rows + tokens * indexer.capacity()) {}

  void* queries;  // In f32 or f16.
  int32_t *blocks, *block_counts;
  int32_t *rows, *counts;
};

}  // namespace tessera
