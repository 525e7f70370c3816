// RoPE on a pair of columns, for DeepSeek-V4's kernels.
#pragma once

#include "kernels/arch/gpu/intrinsics.cuh"

namespace tessera::gpu {

// (cos, sin)
GPU_INLINE float2 cos_sin_at(int position, float frequency) {
  float2 rotation;
  sincosf(position * frequency, &rotation.y, &rotation.x);
  return rotation;
}

GPU_INLINE float2 rotated(float2 pair, float2 rotation) {
  return {fmaf(pair.x, rotation.x, -pair.y * rotation.y),
          fmaf(pair.x, rotation.y, pair.y * rotation.x)};
}

// Unlike fminf, a comparison lets NaN through.
GPU_INLINE uint32_t pack_saturated(float2 pair) {
  constexpr float kMax = 65504;
  const auto one = [](float x) { return fabsf(x) > kMax ? copysignf(kMax, x) : x; };
  return pack_halves(one(pair.x), one(pair.y));
}

}  // namespace tessera::gpu
