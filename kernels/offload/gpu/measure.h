// Timing the link and the CPU on the weights that they will carry.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/device/gpu/gpu_device.h"
#include "kernels/offload/gpu/host_weight.h"

namespace tessera::gpu {

inline constexpr int kMeasuredRows = 24;  // The mailbox must hold as many.

// `staging` holds any one of the weights.
HostRates measure_rates(GpuDevice& device, std::span<HostWeight* const> weights, uint8_t* staging,
                        const Mailbox& box);

}  // namespace tessera::gpu
