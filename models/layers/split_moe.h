// How a layer reaches experts that lie on more than one device.
#pragma once

#include "kernels/moe/ops.h"

namespace tessera {

class SplitMoe {
 public:
  virtual ~SplitMoe() = default;

  // Runs `op`, whose experts are this device's, together with `remote`, the rest of the layer's.
  virtual void run(const MoeOp& op, const Experts& remote, Phase phase) = 0;
};

}  // namespace tessera
