// The MoE kernels for NVIDIA's tensor cores.
#pragma once

#include "kernels/moe/gpu/expert_kernels.h"

namespace tessera::gpu {

inline constexpr int kLargeExpertTile = 128;

int expert_split_tiles(const Stream& stream, const Segment& segment, int strips);
bool moe_pairwise_mma(Stream& stream, const Pairwise& moe);
void grouped_mma(Stream& stream, const Gemm& gemm, const Grouping& groups);
void grouped_wgmma(Stream& stream, const Gemm& gemm, const Grouping& groups);

}  // namespace tessera::gpu
