// Multi-head latent attention (MLA), in its absorbed form. With N for RMSNorm:
//
//   q, c, r = Wqb N(Wqa h), N(Wkva h), Wr h      a head of q ends with its RoPE columns
//   x += Wo Wvb attention([Wkb^T q, rope(q)], [c, rope(r)], c)
//
// Wkb and Wvb have a block for each head. All heads share a token's one row in the KV cache.
#pragma once

#include "models/layers/rope.h"
#include "models/step/step.h"

namespace tessera {

class LatentAttention {
 public:
  struct Weights {
    const MatrixWeight* compress = nullptr;  // Wqa, Wkva and Wr.
    NormWeight query_norm, latent_norm;
    const MatrixWeight* queries = nullptr;
    const MatrixWeight* absorb = nullptr;  // Wkb^T, with zeros for a head's RoPE columns.
    const MatrixWeight* values = nullptr;
    const MatrixWeight* out = nullptr;
    const VectorWeight* frequencies = nullptr;
  };

  // Adds its needs to `shape`, which has its hidden size.
  LatentAttention(const Settings& settings, WeightSet& weights, ModelShape& shape);

  // `prefix` is like {"blk.3", "model.layers.3.self_attn"}.
  Weights read(WeightSet& weights, const Name& prefix) const;

  // Adds to x. It only caches, unless Step::output_is_needed().
  void attend(Step& s, const Normed& h, const Weights& w, Tensor x) const;

 private:
  void read_blocks(WeightSet& weights, const Name& prefix, Weights& w) const;

  int hidden_size_, query_rank_, all_heads_;
  int key_size_, value_size_;  // Of a head, before absorption.
  Columns heads_;              // This rank's.
  Rope rope_;
  RopePairs pairs_;
  WorkspaceId low_rank_, per_head_;
};

}  // namespace tessera
