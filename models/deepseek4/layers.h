// DeepSeek-V4's layers, for the model and for its MTP head.
//
// Hyper-connections mix four residual streams into each sublayer's input h, and add
// its result to them, as kernels/hyper_connections/ops.h describes. With N for RMSNorm, and N0 for
// that without weights:
//
//   attention   c = N(Wqa h);  q = rope(N0(Wqb c)) for each head;  row = rope(N(Wkv h))
//               o = inverse rope(softmax(q . rows / sqrt(d), sink) rows);  result = Wob Woa o
//   MoE         result = shared(h) + the sum of weight_e * expert_e(h) over the top k
//
// The rows are both keys and values: those of the window, and one compressed row for each block of
// 4 or 128 tokens. Among blocks of 4, an indexer chooses. Woa is block-diagonal.
#pragma once

#include "models/deepseek4/weights.h"
#include "models/step/step.h"

namespace tessera::deepseek4 {

class Layers {
 public:
  Layers(const Config& config, const Weights& weights);  // Both must outlive it.

  ModelShape& shape() { return shape_; }
  const ModelShape& shape() const { return shape_; }

  HyperConnections streams(const Step& s, Tensor x, bool fresh = false) const {
    return {x, s.carried(gates_), s.carried(branch_), fresh};
  }

  void fill_rope_tables(Step& s) const;  // Before the first layer.
  // Gives the streams. After the last layer it gives their merge, and leaves them joined.
  Tensor run(Step& s, int index, Tensor x, bool fresh) const;
  Tensor logits(Step& s, Tensor x) const;

 private:
  Mixer on_device(const MixerWeights& w) const;
  Activations mix(Step& s, Tensor x, const MixerWeights& w, bool fresh = false) const;
  const float* cos_sin(const Step& s, const AttentionWeights& w) const;
  Activations cache_keys(Step& s, Tensor in, const AttentionWeights& w) const;
  Activations attend(Step& s, Tensor in, Activations latent, const AttentionWeights& w) const;
  SelectedKeys select(Step& s, Tensor in, Activations queries, const AttentionWeights& w) const;
  void feed_forward(Step& s, Activations h, const FeedForwardWeights& w) const;

  const Config& config_;
  const Weights& weights_;
  ModelShape shape_;

  // With the residual streams, these are all that one layer passes to the next.
  Carried branch_ = shape_.add_carried(config_.hidden_size);
  Carried gates_ = shape_.add_carried(kGates);
  Carried plain_cos_sin_ = shape_.add_carried(kRopeColumns);
  Carried compressed_cos_sin_ = shape_.add_carried(kRopeColumns);

  WorkspaceId selected_rows_ = shape_.add_tensor_workspace(config_.index_top);
  WorkspaceId selected_counts_ = shape_.add_tensor_workspace(1);
};

}  // namespace tessera::deepseek4
