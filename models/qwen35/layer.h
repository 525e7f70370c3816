// A layer of Qwen3.5, 3.6 and 3.8, with the sublayers of sublayers.h. With N for RMSNorm:
//
//   x += delta_net(N(x)), or in every fourth layer attention(N(x))
//   h = N(x);  x += Wdown (silu(Wgate h) * Wup h), or experts(h)
#pragma once

#include "models/qwen35/sublayers.h"

namespace tessera::qwen35 {

struct Layer {
  Layer(Reader& read, const Config& config);

  Tensor run(Step& s, const Sublayers& sublayers, Tensor x) const;

  NormWeight sequence_norm;
  SequenceWeights sequence;
  NormWeight ffn_norm;
  FeedForwardWeights ffn;
};

}  // namespace tessera::qwen35
