// The self-test at start-up: matrix kernels must agree with the portable ones on the actual card.
#pragma once

#include "kernels/device/gpu/gpu_device.h"

namespace tessera::gpu {

// Leaves a new `device` using those of `kernels` that pass, and portable ones in place of the rest,
// each with a warning. The outcomes go to DeviceInfo::self_test.
void self_test(GpuDevice& device, const KernelSet& kernels);

}  // namespace tessera::gpu
