// A Mamba-2 sublayer: x += Wout mamba(Win h). kernels/linear_attention/mamba_ops.h has the
// formulas.
#pragma once

#include "models/step/step.h"

namespace tessera {

class MambaMixer {
 public:
  struct Weights {
    const MatrixWeight* in = nullptr;
    const VectorWeight* conv = nullptr;
    const VectorWeight* conv_bias = nullptr;
    const VectorWeight* step_bias = nullptr;
    const VectorWeight* decay_rate = nullptr;
    const VectorWeight* skip = nullptr;
    NormWeight norm;
    const MatrixWeight* out = nullptr;
  };

  // Adds its needs to `shape`, which has its hidden size.
  MambaMixer(const Settings& settings, const Shard& shard, ModelShape& shape);

  LayerShape layer_shape() const;
  // `prefix` is like {"blk.3", "backbone.layers.3.mixer"}.
  Weights read(WeightSet& weights, const Name& prefix, float eps) const;

  // Adds to x. It only advances the state, unless Step::output_is_needed().
  void mix(Step& s, const Normed& h, const Weights& w, Tensor x) const;

 private:
  int hidden_size_;
  bool is_gguf_;
  MambaShape whole_;
  Columns groups_;  // This rank's.
  MambaShape own_;
  WorkspaceId workspace_;
};

}  // namespace tessera
