// RMSNorm of an f32 row by a whole block, for kernels whose few rows leave them bound by the
// launch.
#pragma once

#include "kernels/arch/gpu/intrinsics.cuh"
#include "kernels/device/types.h"

namespace tessera::gpu {

// Thread t takes columns t, t + blockDim.x and so on. So a row may be normed in place.
class NormedRow {
 public:
  GPU_INLINE NormedRow(const float* x, int width, Norm norm) : x_(x), weight_(norm.weight) {
    if (weight_ == nullptr) return;
    float squares = 0;
    for (int col = threadIdx.x; col < width; col += blockDim.x)
      squares = fmaf(x[col], x[col], squares);
    gain_ = rsqrtf(block_reduce(squares, Sum{}) / width + norm.eps);
  }

  GPU_INLINE float operator[](int col) const {
    return weight_ != nullptr ? x_[col] * gain_ * weight_[col] : x_[col];
  }

 private:
  const float* x_;
  const float* weight_;
  float gain_ = 1;
};

}  // namespace tessera::gpu
