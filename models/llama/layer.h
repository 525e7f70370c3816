// Llama's layer, which several families and drafters share. With N for RMSNorm:
//
//   h = N(x);  x += Wo attention(rope(Wq h), rope(Wk h), Wv h)
//   h = N(x);  x += Wdown (silu(Wgate h) * Wup h)
//
// Qwen2 adds a bias to q, k and v. Qwen3 norms each head of q and k before RoPE, and Qwen3-MoE also
// has an MoE in place of the second line's dense FFN, as Mixtral has. Phi rotates part of each
// head. Granite scales the scores and what each line adds. GLM-4.5 rotates half of each head, and
// has a shared expert beside an MoE that routes by sigmoid scores.
#pragma once

#include <optional>
#include <string>

#include "models/layers/attention.h"
#include "models/layers/ffn.h"

namespace tessera::llama {

struct Variant {
  const char* family;
  RopePairs pairs = RopePairs::kSplit;
  bool qkv_bias = false;  // Always there. In the other families it is optional.
  bool head_norms = false;
  bool experts = false;
  std::optional<int> head_size;  // If the settings give none; otherwise hidden_size / heads.
  bool mixtral = false;  // Its experts are as wide as a dense FFN, and their weights sum to 1.
  bool phi = false;      // The gate and up projections are one tensor, and RoPE may be LongRoPE.
  bool glm = false;
  std::optional<float> score_scale;
  // Of what each sublayer adds. The residual stream is kept divided by it, which changes only the
  // norms' epsilon and the embedding's scale.
  double residual_scale = 1;
  double embedding_scale = 1;
  double logit_divisor = 1;
};

struct Layer : SelfAttention, Ffn {
  NormWeight attention_norm;

  // The layer's result, for the output of qkv's GEMM.
  Tensor run(Step& s, Tensor projected, Tensor x) const;
};

// Conversion to GGUF reorders the rows of Llama's q and k, so that each pair lies together.
inline RopePairs rope_pairs(const Settings& settings) {
  return settings.format() == FileFormat::kGguf ? RopePairs::kAdjacent : RopePairs::kSplit;
}

class Reader {
 public:
  Reader(const Settings& settings, WeightSet& weights, const Variant& variant);

  ModelShape describe() const;  // With no vocabulary or layers yet.
  int layers() const { return layers_; }
  NormWeight norm(const Name& name, int size, float scale = 1) const;
  // `prefix` is like {"blk.3", "model.layers.3"}. q, k and v read so many `inputs`.
  Layer layer(const Name& prefix, int inputs) const;

 private:
  Moe read_moe(const Name& block) const;

  const Settings& settings_;
  WeightSet& weights_;
  Variant variant_;
  int hidden_size_, ffn_width_;
  AttentionReader attention_;
  std::optional<GlmFfnReader> glm_ffn_;
  float eps_;
  int layers_;
};

}  // namespace tessera::llama
