// Weights that a GPU's ops use, but that lie in the host's memory. docs/internals/offload.md has
// the design.
#pragma once

#include "kernels/device/device.h"

namespace tessera {

class Offload : public WeightLoader {};

}  // namespace tessera
