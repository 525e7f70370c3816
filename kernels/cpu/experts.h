// Mixtures of experts on the CPU.
#pragma once

#include <memory>

#include "kernels/cpu/kernel_set.h"
#include "kernels/device.h"
#include "kernels/experts.h"

namespace tessera::cpu {

// The products are those of `device`. Both arguments must outlive the result.
std::shared_ptr<ExpertOps> expert_ops(Device& device, Context& context);

}  // namespace tessera::cpu
