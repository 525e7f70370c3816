// The MoE's entry points for the CPU device.
#pragma once

#include <memory>
#include <span>

#include "kernels/device/cpu/cpu_device.h"

namespace tessera::cpu {

// As Device::load_experts(), and the MoE's part of Device::reserve().
std::unique_ptr<Experts> load_experts(CpuDevice& device, std::span<const HostExpert> experts,
                                      int top_k, Activation activation);
void reserve_moe(CpuDevice& device, int rows);

}  // namespace tessera::cpu
