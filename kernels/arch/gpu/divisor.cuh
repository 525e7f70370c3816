// Division by a reciprocal, for numbers below 2^20. A true division takes some twenty instructions.
#pragma once

#include "kernels/arch/gpu/intrinsics.cuh"

namespace tessera::gpu {

struct Divisor {
  int value = 1;
  float inverse = 1;

  static Divisor of(int value) { return {value, 1.0F / static_cast<float>(value)}; }
  GPU_INLINE int divide(int number) const { return __float2int_rz((number + 0.5F) * inverse); }
  GPU_INLINE int divide_up(int number) const { return divide(number + value - 1); }
};

}  // namespace tessera::gpu
