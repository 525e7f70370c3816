// What the CPU's and the GPU's versions of block selection share.
#pragma once

#include <cstddef>
#include <cstdint>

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
