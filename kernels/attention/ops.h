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

// RopeCacheOp for multi-head latent attention: the batch has one KV head of kLatentKeySize, and an
// F16 cache whose values are its keys. A key is rms_norm(latent) and then kRopeColumns of RoPE key,
// and a query is likewise its absorbed part and then its own RoPE columns.
struct RopeCacheLatentOp {
  static constexpr const char* kName = "rope, cache latent";
  Slice absorbed;    // kLatentSize columns for each head.
  Slice heads;       // The queries before absorption. Each head ends with its RoPE columns.
  Slice compressed;  // The latent vector, and then the RoPE key.
  Norm norm;
  const float* frequencies = nullptr;
  RopePairs pairs = RopePairs::kAdjacent;
  const Batch& batch;
  KvLayer cache;
  Activations queries;
};
static_assert(kLatentKeySize == kLatentSize + kRopeColumns);

// Causal softmax(scale q k^T) v, for `queries` from RopeCacheOp. The heads of `out` have
// value_size() columns.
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
