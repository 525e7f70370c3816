// Flash-Next's layers, for the model and for its MTP head. Gated hyper-connections mix four
// residual streams X into each sublayer's input, and add its result to them, as
// kernels/hyper_connections/gated_ops.h describes. The sublayers are those of
// models/qwen35/sublayers.h:
//
//   delta_net(mix(X)), or in every fourth layer attention(mix(X)) over the indexer's choice
//   experts(mix(X))
//
// A last mix goes straight into the LM head. There are no other norms.
#pragma once

#include "kernels/hyper_connections/gated_ops.h"
#include "models/qwen35/sublayers.h"

namespace tessera::qwen35 {

struct MixerWeights {
  NormWeight norm;
  const MatrixWeight* down = nullptr;
  const MatrixWeight* up = nullptr;

  GatedMixer on_device() const { return {norm.on_device(), down->loaded.get(), up->loaded.get()}; }
};

struct StreamLayer {
  MixerWeights sequence_mixer;
  SequenceWeights sequence;
  MixerWeights ffn_mixer;
  FeedForwardWeights ffn;
};

class StreamLayers {
 public:
  StreamLayers(const Config& config, ModelShape& shape);  // Both must outlive it.

  StreamLayer add_layer(Reader& read, WeightSet& weights);
  MixerWeights read_mixer(Reader& read, WeightSet& weights, const Name& stem,
                          int gates = kStreams) const;

  HyperConnections streams(const Step& s, Tensor x, bool fresh = false) const {
    return {x, s.carried(gates_), s.carried(branch_), fresh};
  }
  void* workspace(const Step& s) const { return s.memory(workspace_); }

  // Gives the streams. After the last layer, which has a `head_mixer`, it gives their merge, and
  // leaves them joined.
  Tensor run(Step& s, const StreamLayer& w, Tensor x, bool fresh,
             const MixerWeights* head_mixer) const;

 private:
  Activations mix(Step& s, const HyperConnections& x, const MixerWeights& w) const;

  const Config& config_;
  Sublayers sublayers_;
  // With the residual streams, these are all that one layer passes to the next.
  Carried branch_, gates_;
  WorkspaceId workspace_;
};

}  // namespace tessera::qwen35
