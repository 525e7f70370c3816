// Grouped-query attention between its projections: Wo attention(rope(Wq h), rope(Wk h), Wv h)
#pragma once

#include "models/layers/rope.h"
#include "models/step/step.h"

namespace tessera {

struct SelfAttention {
  const MatrixWeight* qkv = nullptr;
  HeadWeights heads;
  AttentionOptions attention;
  const MatrixWeight* attention_out = nullptr;

  // Adds to x, for the output of qkv's GEMM. It only caches, unless Step::output_is_needed().
  void attend(Step& s, Slice projected, Tensor x) const;
};

struct AttentionReader {
  WeightSet& weights;
  HeadShape heads;
  int hidden_size = 0;
  Rope rope;  // Without frequencies, nothing is rotated.
  RopePairs pairs = RopePairs::kSplit;
  bool needs_bias = false;  // On q, k and v. It is otherwise optional.
  const char* out_name = "o_proj";

  int query_width() const { return heads.heads * heads.size; }
  int key_width() const { return heads.kv_heads * heads.size; }

  // A model's shape, as far as attention decides it.
  ModelShape describe(const char* family) const;

  // `prefix` is like {"blk.3", "model.layers.3.self_attn"}. q, k and v read so many `inputs`.
  SelfAttention read(const Name& prefix, int inputs) const;  // This rank's heads.
  SelfAttention read_whole(const Name& prefix, int inputs) const;
};

}  // namespace tessera
