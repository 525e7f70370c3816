// GELU without a branch or a call, as a GEMM's epilogue needs it.
#pragma once

#include "kernels/encoder/gelu.h"
#include "kernels/encoder/ops.h"
#include "kernels/gemm/gpu/epilogue.cuh"

namespace tessera::gpu {

template <Nonlinearity kForm>
GPU_INLINE float nonlinear(float x) {
  if constexpr (kForm == Nonlinearity::kNone) {
    return x;
  } else if constexpr (kForm == Nonlinearity::kGeluTanh) {
    return x * gate_sigmoid(x, Activation::Curve::kGelu);
  } else {
    using namespace gelu;
    constexpr float kHalfLog2E = 0.7213475204F;
    const float t = __fdividef(1, fmaf(fabsf(x), kTailRate, 1));
    const float sum = fmaf(fmaf(fmaf(fmaf(kTail5, t, kTail4), t, kTail3), t, kTail2), t, kTail1);
    return fmaf(-fabsf(x) * t, sum * fast_exp2(x * x * -kHalfLog2E), fmaxf(x, 0));
  }
}

// Calls visit(form), with the form as a std::integral_constant.
template <class Visit>
GPU_INLINE void with_nonlinearity(Nonlinearity form, Visit visit) {
  using enum Nonlinearity;
  if (form == kNone) return visit(std::integral_constant<Nonlinearity, kNone>{});
  if (form == kGelu) return visit(std::integral_constant<Nonlinearity, kGelu>{});
  return visit(std::integral_constant<Nonlinearity, kGeluTanh>{});
}

}  // namespace tessera::gpu
