// Helpers that the SIMD kernels share. Like every -inl.h here, it is compiled once for each target.
#if defined(TESSERA_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TESSERA_VECTORS_INL_H
#undef TESSERA_VECTORS_INL_H
#else
#define TESSERA_VECTORS_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <cstring>

#include "kernels/quant/tensor_type.h"

// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define TESSERA_UNROLL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kF32;
using Floats = hn::Vec<decltype(kF32)>;
inline constexpr size_t kLanes = hn::MaxLanes(kF32);

template <TensorType kType>
HWY_INLINE Floats load_as_floats(const void* from) {
  if constexpr (kType == TensorType::F32) {
    return hn::LoadU(kF32, static_cast<const float*>(from));
  } else {
    using Half = std::conditional_t<kType == TensorType::F16, hwy::float16_t, hwy::bfloat16_t>;
    const auto bits =
        hn::LoadU(hn::Rebind<uint16_t, decltype(kF32)>(), static_cast<const uint16_t*>(from));
    return hn::PromoteTo(kF32, hn::BitCast(hn::Rebind<Half, decltype(kF32)>(), bits));
  }
}

// Masked moves are slow on some processors, so only a ragged end pays for them.
HWY_INLINE Floats load_up_to(const float* from, size_t count) {
  return count >= kLanes ? hn::LoadU(kF32, from) : hn::LoadN(kF32, from, count);
}

HWY_INLINE void store_up_to(Floats values, float* to, size_t count) {
  if (count >= kLanes)
    hn::StoreU(values, kF32, to);
  else
    hn::StoreN(values, kF32, to, count);
}

// exp(x) for x <= 0. Negligible results become 0, as subnormal products are slow.
HWY_INLINE Floats exp_or_zero(Floats x) {
  const Floats least = hn::Set(kF32, -60);
  const auto negligible = hn::Lt(x, least);
  const Floats result = hn::IfThenZeroElse(negligible, hn::Exp(kF32, hn::Max(x, least)));
  return hn::IfThenElse(hn::IsNaN(x), x, result);
}

// sums[m][v] += a[m * a_row + k * a_step] * b(k, v), for k below `depth`: the core of every f32
// GEMM, with a scalar of one operand against vectors of the other.
template <size_t kRows, size_t kVectors, class LoadB>
HWY_INLINE void accumulate(const float* a, size_t a_row, size_t a_step, const LoadB& b,
                           size_t depth, Floats (&sums)[kRows][kVectors]) {
  for (size_t k = 0; k < depth; ++k, a += a_step) {
    Floats right[kVectors];
    TESSERA_UNROLL for (size_t v = 0; v < kVectors; ++v) right[v] = b(k, v);
    TESSERA_UNROLL for (size_t m = 0; m < kRows; ++m) {
      const Floats left = hn::Set(kF32, a[m * a_row]);
      TESSERA_UNROLL for (size_t v = 0; v < kVectors; ++v) sums[m][v] =
          hn::MulAdd(left, right[v], sums[m][v]);
    }
  }
}

// Calls visit(m, v, sums[m][v]).
template <size_t kRows, size_t kVectors, class Visit>
HWY_INLINE void for_each_sum(Floats (&sums)[kRows][kVectors], const Visit& visit) {
  TESSERA_UNROLL for (size_t m = 0; m < kRows; ++m) {
    TESSERA_UNROLL for (size_t v = 0; v < kVectors; ++v) visit(m, v, sums[m][v]);
  }
}

// Covers [0, count) by calls of visit.operator()<size>(first), with the largest sizes that fit.
template <size_t... kSizes, class Visit>
HWY_INLINE void in_blocks(size_t count, const Visit& visit) {
  size_t first = 0;
  const auto take = [&]<size_t kSize>() HWY_ATTR {
    for (; first + kSize <= count; first += kSize) visit.template operator()<kSize>(first);
  };
  (take.template operator()<kSizes>(), ...);
}

}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
