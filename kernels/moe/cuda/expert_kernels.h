// The MoE kernels for NVIDIA's tensor cores.
#pragma once

#include "kernels/moe/gpu/expert_kernels.h"

namespace tessera::gpu {

inline constexpr int kLargeExpertTile = 128;

void moe_pairwise_mma(Stream& stream, const Pairwise& moe);
void grouped_mma(Stream& stream, const Gemm& gemm, const Grouping& groups);
void grouped_wgmma(Stream& stream, const Gemm& gemm, const Grouping& groups);

}  // namespace tessera::gpu
