// Mixtures of experts on a GPU.
#pragma once

#include <memory>

#include "kernels/experts.h"
#include "kernels/gpu/gpu_device.h"

namespace tessera::gpu {

std::shared_ptr<ExpertOps> expert_ops(GpuDevice& device);

}  // namespace tessera::gpu
