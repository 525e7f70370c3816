// The sublayers of Qwen3.5 and its successors. With h for their input, and N for RMSNorm:
//
//   delta net   Wout delta(Wqkv h, Wz h, Walpha h, Wbeta h), as kernels/linear_attention/ops.h
//   describes attention   Wo (sigmoid(Wg h) * attention(rope(N(Wq h)), rope(N(Wk h)), Wv h))
//   experts     sigmoid(w . h) shared(h) + the sum of weight_e * expert_e(h) over the chosen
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

// With one residual stream, and no vocabulary or layers yet.
ModelShape describe(const std::string& family, const Config& config);

class Sublayers {
 public:
  Sublayers(const Config& config, ModelShape& shape);  // Both must outlive it.

  LayerShape& add_layer(const SequenceWeights& w);

  // From the product of w.in to the input of w.out. If no output is needed, it may only write the
  // layer's state, and then gives nothing.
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
