// The MoE's entry points for a GPU device.
#pragma once

#include <memory>
#include <span>

#include "kernels/device/gpu/gpu_device.h"

namespace tessera::gpu {

// As Device::load_experts(), and the MoE's part of Device::reserve().
std::unique_ptr<Experts> load_experts(GpuDevice& device, std::span<const HostExpert> experts,
                                      int top_k, Activation activation);
void reserve_moe(GpuDevice& device, int rows);

}  // namespace tessera::gpu
