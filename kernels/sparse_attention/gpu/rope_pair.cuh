// Turning a pair of columns, for DeepSeek-V4's kernels.
#pragma once

#include "kernels/arch/gpu/intrinsics.cuh"

namespace tessera::gpu {

// (cos, sin)
GPU_INLINE float2 turn_at(int position, float frequency) {
  float2 turn;
  sincosf(position * frequency, &turn.y, &turn.x);
  return turn;
}

GPU_INLINE float2 turned(float2 pair, float2 turn) {
  return {fmaf(pair.x, turn.x, -pair.y * turn.y), fmaf(pair.x, turn.y, pair.y * turn.x)};
}

// Unlike fminf, a comparison lets NaN through.
GPU_INLINE uint32_t pack_saturated(float2 pair) {
  constexpr float kMax = 65504;
  const auto one = [](float x) { return fabsf(x) > kMax ? copysignf(kMax, x) : x; };
  return pack_halves(one(pair.x), one(pair.y));
}

}  // namespace tessera::gpu
