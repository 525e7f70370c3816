#pragma once

#include <span>

#include "kernels/cpu/kernel_set.h"

namespace tessera::cpu {

// Device::sample() for one row. `scratch` holds twice as many floats as there are logits.
SampleResult sample_row(const KernelSet& kernels, std::span<const float> logits,
                        const SampleRow& row, float* scratch);

}  // namespace tessera::cpu
