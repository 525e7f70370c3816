// The GEMM epilogue: from accumulators to stored, added or gated results.
#pragma once

#include "kernels/arch/gpu/intrinsics.cuh"
#include "kernels/gemm/gpu/gemm.h"

namespace tessera::gpu {

// A token, and the even one of two rows of a segment.
struct Place {
  int token;
  int row;
};

// |activation(g, u)| <= |g| |u| <= |x|^2 * gain, so at this scale no result exceeds 2^kL2NormBits.
GPU_INLINE float gated_scale(float x_scale, float gain) {
  return x_scale * x_scale * (gain * (1 << kL2NormBits));
}

// SiLU and GELU are both the gate times a sigmoid. This is the sigmoid.
GPU_INLINE float gate_sigmoid(float gate, Activation::Curve curve) {
  constexpr float kSilu = -1.442695041F;
  constexpr float kGelu = kSilu * 1.595769122F;  // 2 sqrt(2 / pi)
  const bool gelu = curve == Activation::Curve::kGelu;
  const float slope = fmaf(gate * (gelu ? kGelu * 0.044715F : 0), gate, gelu ? kGelu : kSilu);
  return __fdividef(1, 1 + fast_exp2(gate * slope));
}

// Applies Activation::limit to (gate, up). Unlike fminf, comparisons let NaN through.
GPU_INLINE float2 limited(float2 sums, float limit) {
  return {sums.x > limit ? limit : sums.x,
          fabsf(sums.y) > limit ? copysignf(limit, sums.y) : sums.y};
}

// From a gate and an up sum in the input's scale to their result in gated_scale().
GPU_INLINE uint16_t gated_value(float2 sums, float x_scale, const Output& out) {
  sums = limited(sums, __fdividef(out.activation.limit, x_scale));
  return to_half(sums.x * gate_sigmoid(sums.x * x_scale, out.activation.curve) *
                 (sums.y * __fdividef(1.0F / (1 << kL2NormBits), out.gain)));
}

GPU_INLINE void store_gated(const Output& out, int token, int col, float2 sums, float x_scale) {
  out.gated.row(token)[col] = gated_value(sums, x_scale, out);
  if (col == 0) out.gated.row_scales[token] = gated_scale(x_scale, out.gain);
}

// Finishes kCount pairs of sums, ignoring padding. Pair i lies offset(i) from `origin`; constant
// offsets cost next to no address arithmetic. All loads come before the stores, and so overlap.
template <int kCount, class Offset>
GPU_INLINE void emit_scaled(int all_tokens, const Segment& segment, const Output& out,
                            const float2 (&sums)[kCount], const float (&row_scales)[kCount],
                            Place origin, Offset offset) {
  const int tokens = all_tokens - origin.token;
  if (out.mode == Output::Mode::kGated) {
    uint16_t* start = settled(out.gated.row(origin.token) + origin.row / 2);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      store_if(offset(i).token < tokens,
               start + offset(i).token * unsigned(out.gated.stride) + offset(i).row / 2,
               gated_value(sums[i], row_scales[i], out));
    if (origin.row != 0) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      if (offset(i).row == 0 && offset(i).token < tokens)
        (out.gated.row_scales + origin.token)[offset(i).token] =
            gated_scale(row_scales[i], out.gain);
    return;
  }

  float* start = settled(out.data + static_cast<size_t>(origin.token) * out.stride +
                         segment.first_row + origin.row);
  const auto address = [&](int i) {
    return start + offset(i).token * unsigned(out.stride) + offset(i).row;
  };
  const auto exists = [&](int i, int side) {
    return offset(i).token < (offset(i).row + side < segment.rows - origin.row ? tokens : 0);
  };
  const bool adding = out.mode == Output::Mode::kAdd;
  if ((out.stride | segment.first_row | segment.rows) % 2 == 0) {
    float2 before[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      before[i] = adding && exists(i, 0) ? load<float2>(address(i)) : float2{0, 0};
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      store_if(exists(i, 0), reinterpret_cast<float2*>(address(i)),
               float2{fmaf(sums[i].x, row_scales[i], before[i].x),
                      fmaf(sums[i].y, row_scales[i], before[i].y)});
  } else {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      float* target = address(i / 2) + i % 2;
      const float sum = i % 2 == 0 ? sums[i / 2].x : sums[i / 2].y;
      if (exists(i / 2, i % 2)) *target = fmaf(sum, row_scales[i / 2], adding ? *target : 0);
    }
  }
}

// The same, with the row scales of the GEMM's input.
template <int kCount, class Offset>
GPU_INLINE void emit(const HalfRows& x, const Segment& segment, const Output& out,
                     const float2 (&sums)[kCount], Place origin, Offset offset) {
  const float* own_scales = settled(x.row_scales + origin.token);
  float row_scales[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    row_scales[i] = offset(i).token < x.rows - origin.token ? own_scales[offset(i).token] : 0;
  emit_scaled(x.rows, segment, out, sums, row_scales, origin, offset);
}

GPU_INLINE void emit(const HalfRows& x, const Segment& segment, const Output& out, float2 sum,
                     Place at) {
  const float2 sums[] = {sum};
  emit(x, segment, out, sums, at, [](int) { return Place{0, 0}; });
}

}  // namespace tessera::gpu
