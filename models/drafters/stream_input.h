// The input of an MTP head whose model has hyper-connections. With N for RMSNorm, at position p:
//
//   X_s = Weh [N(embed(token p)), N(stream s at p - 1)]
//
// The streams are those before the last mix: the head's own, until the target has run a position.
#pragma once

#include <cstdint>
#include <vector>

#include "models/step/step.h"

namespace tessera {

class StreamInput {
 public:
  struct Weights {
    const MatrixWeight* embedding = nullptr;
    NormWeight embedding_norm;
    NormWeight hidden_norm;          // With weights for each stream.
    Name join;                       // Weh,
    Name for_embedding, for_hidden;  // or else its two halves.
    std::vector<float> idle_gates;   // Under which a mix joins nothing to the streams.
  };

  // Adds its needs to `shape`, which has its one layer.
  StreamInput(const Settings& settings, WeightSet& weights, const Weights& own, ModelShape& shape);
  StreamInput(const StreamInput&) = delete;

  // Gives the streams, and leaves the branch and the gates of `first_mix` as that mix needs them.
  Tensor run(Step& s, const HyperConnections& first_mix) const;
  static void keep(Step& s, Tensor streams);  // For the next position.

 private:
  const MatrixWeight* read_halves(const Settings& settings, WeightSet& weights, const Weights& own,
                                  int width);

  const MatrixWeight* embedding_;
  NormWeight embedding_norm_, hidden_norm_;
  const VectorWeight* idle_gates_;
  std::vector<uint8_t> joined_halves_;  // What `join_` loads, if the files have halves.
  const MatrixWeight* join_ = nullptr;
};

}  // namespace tessera
