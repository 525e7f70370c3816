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
    constexpr auto kTerms = gelu::log2_tail();
    float exponent = kTerms[0];
#pragma unroll
    for (size_t i = 1; i < kTerms.size(); ++i) exponent = fmaf(exponent, fabsf(x), kTerms[i]);
    return fmaf(-fabsf(x), fast_exp2(exponent), fmaxf(x, 0));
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
