// ExpertKernels::grouped_gemv and gemv_tile_tokens, for Hopper's large shared memory.
#pragma once

#include "kernels/moe/gpu/expert_kernels.h"

namespace tessera::gpu {

int gemv_tile_tokens(const Stream& stream, const ExpertShape& shape, int pairs);
void grouped_gemv(Stream& stream, const Gemm& gemm, const Grouping& groups);

}  // namespace tessera::gpu
