// The steps of the encoders' ops that have a scalar and a SIMD version. `out` may be `x`.
#pragma once

#include <span>

#include "kernels/encoder/ops.h"

namespace tessera::cpu {

struct EncoderRowKernels {
  void (*layer_norm)(std::span<const float> x, LayerNorm norm, float* out);
  void (*activate)(std::span<float> x, const float* bias, Nonlinearity nonlinearity);
};

EncoderRowKernels simd_encoder_rows();

}  // namespace tessera::cpu
