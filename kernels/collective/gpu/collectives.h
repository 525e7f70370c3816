// The launchers of the collectives' kernels.
#pragma once

#include "kernels/collective/ops.h"
#include "kernels/device/gpu/stream.h"

namespace tessera::gpu {

void all_reduce(Stream& stream, const AllReduceOp& op);
void all_gather(Stream& stream, const AllGatherOp& op);
void sum_activations(Stream& stream, const SumActivationsOp& op);

}  // namespace tessera::gpu
