// The launcher of the sampling kernels.
#pragma once

#include "kernels/device/gpu/stream.h"
#include "kernels/sampling/ops.h"

namespace tessera::gpu {

void sample(Stream& stream, const SampleOp& op);
void verify(Stream& stream, const VerifyOp& op);

}  // namespace tessera::gpu
