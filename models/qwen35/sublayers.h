// The sublayers of Qwen3.5 and its successors. With h for their input, and N for RMSNorm:
//
//   DeltaNet    Wout delta(Wqkv h, Wz h, Walpha h, Wbeta h); see kernels/linear_attention/ops.h
//   attention   Wo (sigmoid(Wg h) * attention(rope(N(Wq h)), rope(N(Wk h)), Wv h))
//   MoE         sigmoid(w . h) shared(h) + the sum of weight_e * expert_e(h) over the top k
//
// In Flash-Next an indexer chooses attention's keys, as kernels/sparse_attention/block_ops.h
// describes.
#pragma once

#include <optional>
#include <string>

#include "models/model_shape.h"
#include "models/qwen35/weights.h"
#include "models/step/step.h"

namespace tessera::qwen35 {

// A shape with one residual stream, and no vocabulary or layers yet.
ModelShape describe(const std::string& family, const Config& config);

class Sublayers {
 public:
  Sublayers(const Config& config, ModelShape& shape);  // Both must outlive it.

  LayerShape& add_layer(const SequenceWeights& w);

  // DeltaNet or attention: from the output of w.in's GEMM to the input of w.out's. If no output is
  // needed, it may only write the layer's KV cache or state, and then returns nothing.
  std::optional<Activations> mix_tokens(Step& s, Tensor in, const SequenceWeights& w) const;
  // out = or += the experts' result. `h` may be already_normed(), and `out` may be h.x.
  void experts(Step& s, Normed h, const FeedForwardWeights& w, Tensor out, Write write) const;

 private:
  std::optional<Activations> run(Step& s, Tensor in, const DeltaWeights& w) const;
  std::optional<Activations> run(Step& s, Tensor in, const AttentionWeights& w) const;
  SelectedKeys select(Step& s, Tensor in, const AttentionWeights& w) const;

  const Config& config_;
  ModelShape& shape_;
  WorkspaceId workspace_;
};

}  // namespace tessera::qwen35
