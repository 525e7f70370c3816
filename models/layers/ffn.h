// The second half of a layer: x += FFN(N(x)), for a gated FFN, an MoE, or an MoE beside a shared
// expert.
#pragma once

#include <optional>

#include "models/layers/moe.h"

namespace tessera {

struct Ffn {
  NormWeight ffn_norm;
  const MatrixWeight* gate_up = nullptr;
  const MatrixWeight* down = nullptr;
  std::optional<Moe> moe;  // With it, gate_up and down are a shared expert, or null.

  // Ends a layer whose KV cache or state has been written, and so takes the early exit.
  Tensor feed_forward(Step& s, Tensor x) const;

  // The dense FFN or, once there is an MoE, the shared expert. `prefix` is like
  // {"blk.3", "model.layers.3.mlp"}. With `fused`, the gate and up projections are one tensor.
  void read_gated(WeightSet& weights, const Name& prefix, int hidden_size, int width,
                  bool fused = false);
};

// Reads the FFNs of GLM: dense in the first layers, and then a shared expert beside an MoE that
// routes by sigmoid scores.
class GlmFfnReader {
 public:
  GlmFfnReader(const Settings& settings, WeightSet& weights, int hidden_size);

  int widest() const;
  void read(const Name& prefix, Ffn& w) const;  // All but its norm.

 private:
  const Settings& settings_;
  WeightSet& weights_;
  ExpertShape experts_;
  int dense_width_, shared_width_;
};

// Whether the block of that prefix is a dense FFN, rather than an MoE.
bool is_dense_ffn(const WeightSet& weights, const Name& prefix);

// Refuses a model whose `key` names another activation than `expected`.
void require_activation(const Settings& settings, const char* key = "hidden_act",
                        const std::string& expected = "silu");

}  // namespace tessera
