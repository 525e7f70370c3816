// The kernels for experts on NVIDIA's matrix units.
#pragma once

#include "kernels/moe/gpu/expert_kernels.h"

namespace tessera::gpu {

inline constexpr int kWideBundle = 128;

void mix_pairwise_mma(Queue& queue, const Pairwise& mixture);
void grouped_mma(Queue& queue, const Product& product, const Grouping& groups);
void grouped_wgmma(Queue& queue, const Product& product, const Grouping& groups);

}  // namespace tessera::gpu
