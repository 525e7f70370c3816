// Paged attention, and the RoPE and KV cache write before it.
#pragma once

#include "kernels/device/types.h"

namespace tessera {

// Rows of `qkv` hold the heads of q, then k, then v. k and v go to the cache and q to `queries`.
// If the rows end after k, v is made from k's columns. If they end after q, nothing is cached.
struct RopeCacheOp {
  static constexpr const char* kName = "rope, cache";
  Slice qkv;
  HeadTransform transform;
  const Batch& batch;
  KvLayer cache;
  Activations queries;
};

// Causal softmax(scale q k^T) v, for `queries` from RopeCacheOp.
struct AttentionOp {
  static constexpr const char* kName = "attention";
  Activations queries;
  AttentionOptions options;
  const Batch& batch;
  KvLayer cache;
  Activations out;
};

// RopeCacheOp and then AttentionOp, in fewer kernels where that is faster. `queries` is only
// workspace.
struct RopeAttentionOp {
  static constexpr const char* kName = "rope, attention";
  Slice qkv;
  HeadTransform transform;
  AttentionOptions options;
  const Batch& batch;
  KvLayer cache;
  Activations queries;
  Activations out;

  RopeCacheOp rope() const { return {qkv, transform, batch, cache, queries}; }
  AttentionOp attention() const { return {queries, options, batch, cache, out}; }
};

}  // namespace tessera
