// EAGLE-3: one Llama layer, whose attention reads twice the usual width. With N for RMSNorm, at
// position p:
//
//   q, k and v are projected from [N(embed(token p)), N(g at p - 1)]
//   the residual stream starts as g at p - 1, or as its norm
//   g at p = the layer's output, or its norm, whose logits predict token p + 1
//
// Once the target has run a position, Wfc [taps] takes the place of that g.
#pragma once

#include <memory>

#include "models/family.h"

namespace tessera {

std::unique_ptr<Family> read_eagle3(const Settings& settings, WeightSet& weights,
                                    const Family& target);

}  // namespace tessera
