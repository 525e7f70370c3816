// LayerNorm and GELU on vectors.
#include "kernels/arch/cpu/targets.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/encoder/cpu/rows_simd.cpp"
#include <hwy/foreach_target.h>  // Includes this file again for each target.

#include <cmath>
#include <numbers>

#include "kernels/arch/cpu/vectors-inl.h"
#include "kernels/encoder/cpu/rows.h"
#include "kernels/encoder/gelu.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {

void layer_norm(std::span<const float> x, LayerNorm norm, float* out) {
  const size_t size = x.size();
  Floats sums = hn::Zero(kF32);
  for (size_t i = 0; i < size; i += kLanes) sums = hn::Add(sums, load_up_to(&x[i], size - i));
  const Floats mean = hn::Set(kF32, hn::ReduceSum(kF32, sums) / static_cast<float>(size));
  const auto centred = [&](size_t i) HWY_ATTR {
    return hn::IfThenElseZero(hn::FirstN(kF32, size - i),
                              hn::Sub(load_up_to(&x[i], size - i), mean));
  };
  Floats squares = hn::Zero(kF32);
  for (size_t i = 0; i < size; i += kLanes) squares = hn::MulAdd(centred(i), centred(i), squares);
  const float variance = hn::ReduceSum(kF32, squares) / static_cast<float>(size);
  const Floats gain = hn::Set(kF32, 1 / std::sqrt(variance + norm.eps));
  for (size_t i = 0; i < size; i += kLanes)
    store_up_to(hn::MulAdd(hn::Mul(centred(i), gain), load_up_to(norm.weight + i, size - i),
                           load_up_to(norm.bias + i, size - i)),
                out + i, size - i);
}

// The share of x that GELU drops if x is positive, and keeps if it is negative.
HWY_INLINE Floats gelu_tail(Floats x, Nonlinearity form) {
  const auto constant = [](float value) HWY_ATTR { return hn::Set(kF32, value); };
  const Floats one = constant(1), size = hn::Abs(x), square = hn::Mul(x, x);
  if (form == Nonlinearity::kGeluTanh) {
    const Floats odds = exp_or_zero(hn::Mul(hn::Mul(size, constant(-gelu::kSlope)),
                                            hn::MulAdd(square, constant(gelu::kCubic), one)));
    return hn::Div(odds, hn::Add(one, odds));
  }
  Floats exponent = hn::Zero(kF32);
  for (const float term : gelu::log2_tail())
    exponent = hn::MulAdd(exponent, size, constant(term * std::numbers::ln2_v<float>));
  return exp_or_zero(exponent);
}

void activate(std::span<float> x, const float* bias, Nonlinearity nonlinearity) {
  for (size_t i = 0; i < x.size(); i += kLanes) {
    const size_t left = x.size() - i;
    Floats value = load_up_to(&x[i], left);
    if (bias != nullptr) value = hn::Add(value, load_up_to(bias + i, left));
    if (nonlinearity != Nonlinearity::kNone)
      value =
          hn::NegMulAdd(hn::Abs(value), gelu_tail(value, nonlinearity), hn::ZeroIfNegative(value));
    store_up_to(value, &x[i], left);
  }
}

EncoderRowKernels encoder_rows() { return {layer_norm, activate}; }

}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::cpu {

HWY_EXPORT(encoder_rows);

EncoderRowKernels simd_encoder_rows() { return HWY_DYNAMIC_DISPATCH(encoder_rows)(); }

}  // namespace tessera::cpu
#endif
