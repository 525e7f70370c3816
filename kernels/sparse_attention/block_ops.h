// How Qwen3.8-Flash-Next chooses the keys that a token attends to. A layer runs:
//
//   GemmOp            h -> q, k, v, the indexer's queries and its raw key
//   RopeCacheOp
//   PoolKeysOp        on all rows of the step; what follows may run on fewer, with their batch
//   SelectBlocksOp    gives AttentionOptions::selected
//   AttentionOp
//
// A *block* is `ratio` consecutive tokens of a sequence. Batches have no window.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/device/types.h"

namespace tessera {

// The width of a compressed row. Smaller heads are padded to it with zeros.
inline constexpr int kPooledKeySize = 128;

// rope() rotates a head's pairs (i, i + rotated / 2) by f32(position * frequencies[i]).
//   key[b]   = rope(rms_norm(mean of block b's raw keys), at position b * ratio)
//   query    = rope(rms_norm(raw query))
//   score[b] = sum over heads of relu(query . key[b]), for the (position + 1) / ratio whole blocks
// A token attends to its `top` best blocks, the lowest of those that tie, and to its open block.
struct BlockIndexer {
  int heads = 0;  // Up to 64, and up to four are scored on the matrix units.
  int size = 0;   // Of a head: up to kPooledKeySize.
  int ratio = 0;  // A power of two, up to kPageTokens.
  int top = 0;    // In blocks.
  Norm query_norm, key_norm;
  const float* frequencies = nullptr;  // M-RoPE's sections follow: see rope_position().
  int rotated = 0;                     // Even, and at most `size`.
  float rope_gain = 1;                 // Multiplies the rotated columns.

  // The most tokens in a selection. A sequence no longer than this is selected whole.
  constexpr int capacity() const { return (top + 1) * ratio - 1; }
  constexpr size_t page_bytes() const {
    return sizeof(uint16_t) * page_rows(ratio) * kPooledKeySize;
  }
  // Of the open block's sum. The whole state, and a draft's log, is block_keys.h's OpenBlock.
  static constexpr size_t state_bytes() { return sizeof(float) * kPooledKeySize; }
  // What SelectBlocksOp needs for each row of a step.
  constexpr size_t workspace_bytes() const {
    return sizeof(float) * heads * kPooledKeySize + sizeof(int32_t) * (top + capacity() + 2);
  }
};

// Chosen blocks, from any source: [token, width], of which the first counts[token] are read, or all
// if there are no counts. An entry is *invalid* unless it is a whole block that its token can see.
struct ChosenBlocks {
  const int32_t* blocks = nullptr;
  const int32_t* counts = nullptr;
  int tokens = 0;
  int width = 0;
  int ratio = 1;

  constexpr int capacity() const { return (width + 1) * ratio - 1; }
};

// Writes the keys of the blocks that this step completes to `pooled.keys`, through
// BatchSpan::pages. Their bits do not depend on how a sequence is cut into spans. No block is open
// at a checkpoint, so the checkpoints' state slots are left alone.
struct PoolKeysOp {
  static constexpr const char* kName = "pool_keys";
  BlockIndexer indexer;
  Slice raw_keys;
  const Batch& batch;
  StateLayer state;
  KvLayer pooled;
};

// Chooses each token's rows of the layer's `cache`, in rising order. `selected`, on the host, is
// set at once to where they will lie in `workspace`, which is aligned like a Buffer. A GPU prefills
// the tokens that keep every key with dense attention, which is faster. If a prefill pass has no
// others, nothing need run, and it may be set to no selection.
struct SelectBlocksOp {
  static constexpr const char* kName = "indexer";
  BlockIndexer indexer;
  Slice raw_queries;
  const Batch& batch;
  KvLayer pooled;
  KvLayer cache;
  void* workspace = nullptr;
  SelectedKeys& selected;
};

// The preparation pass, with which SelectBlocksOp ends. Drops invalid and repeated entries, and
// lists the tokens of the others in their order, then those of the open block: SelectedKeys'
// `rows`, with chosen.capacity(), and `counts`.
struct ListKeysOp {
  static constexpr const char* kName = "list_keys";
  ChosenBlocks chosen;
  const Batch& batch;
  int32_t* rows = nullptr;
  int32_t* counts = nullptr;
};

}  // namespace tessera
