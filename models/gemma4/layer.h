// A layer of Gemma 4 or of its assistant. With N for RMSNorm, and N0 for one without a weight:
//
//   h = N(x);  x += N(Wo attention(rope N(Wq h), rope N(Wk h), N0(Wv h)))   scores are not scaled
//   h = N(x);  x += N(Wdown (gelu(Wgate h) * Wup h))
//              x += N(Wout (gelu(Wgate' x) * e[layer]))                     E4B only
//              x *= the layer's scale
#pragma once

#include "models/gemma4/weights.h"

namespace tessera::gemma4 {

Tensor run_layer(Step& s, const Model& model, int index, Tensor x);

}  // namespace tessera::gemma4
