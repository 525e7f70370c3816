// What the kernels of gated hyper-connections share.
#pragma once

#include "kernels/arch/gpu/intrinsics.cuh"
#include "kernels/hyper_connections/gpu/gated_mix.h"
#include "kernels/norm/gpu/norm.cuh"

namespace tessera::gpu {

inline constexpr float kMinusLog2E = -1.442695041F;

// sigmoid(x), from kMinusLog2E * x.
GPU_INLINE float sigmoid_of_scaled(float scaled) { return __fdividef(1, 1 + fast_exp2(scaled)); }
GPU_INLINE float fast_sigmoid(float x) { return sigmoid_of_scaled(kMinusLog2E * x); }

// These two take results of the `down` GEMM.
GPU_INLINE float low_activation(float low) { return low / kStreams * fast_sigmoid(low / kStreams); }
GPU_INLINE float injection_gate(float inject) { return 2 * fast_sigmoid(inject / kStreams); }

// Totals over the block, in a fixed order. A kernel may call it once.
template <int kCount>
GPU_INLINE void block_totals(float (&values)[kCount]) {
  __shared__ float of_warp[kCount][kWarp];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] = warp_reduce(values[i], Sum{});
    if (lane_id() == 0) of_warp[i][warp_id()] = values[i];
  }
  __syncthreads();
  const bool used = lane_id() * kWarp < blockDim.x;
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = warp_reduce(used ? of_warp[i][lane_id()] : 0, Sum{});
}

}  // namespace tessera::gpu
