// The end of every product: from sums to stored, added or gated results.
#pragma once

#include "kernels/gpu/intrinsics.cuh"
#include "kernels/gpu/product.h"

namespace tessera::gpu {

// A token, and the even one of two rows of a segment.
struct Place {
  int token;
  int row;
};

// |silu(g) * u| <= |g| |u| <= |x|^2 * gain, so in this unit no result exceeds 2^kLengthBits.
GPU_INLINE float gated_unit(float x_unit, float gain) {
  return x_unit * x_unit * (gain * (1 << kLengthBits));
}

GPU_INLINE uint16_t gated_value(float gate, float up, float unit) {
  // The reciprocal of a power of two: negate its exponent.
  const float per_unit = bits_as<float>(0x7f000000 - bits_as<uint32_t>(unit));
  return to_half(__fdividef(gate, 1 + fast_exp2(-1.442695041F * gate)) * (up * per_unit));
}

// Finishes kCount pairs of sums, those at place(0), place(1) and so on, ignoring padding. It loads
// all that it needs before its first store, so that the loads overlap.
template <int kCount, class Locate>
GPU_INLINE void emit(const HalfRows& x, const Segment& segment, const Output& out,
                     const float2 (&sums)[kCount], Locate place) {
  float units[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) units[i] = x.units[min(place(i).token, x.rows - 1)];

  if (out.mode == Output::Mode::kGated) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Place at = place(i);
      const float unit = gated_unit(units[i], out.gain);
      const uint16_t value = gated_value(sums[i].x * units[i], sums[i].y * units[i], unit);
      if (at.token < x.rows) out.gated.row(at.token)[at.row / 2] = value;
      if (at.token < x.rows && at.row == 0) out.gated.units[at.token] = unit;
    }
    return;
  }

  const auto address = [&](Place at) {
    return out.data + static_cast<size_t>(at.token) * out.stride + segment.first_row + at.row;
  };
  const auto exists = [&](Place at, int side) {
    return at.token < x.rows && at.row + side < segment.rows;
  };
  const bool adding = out.mode == Output::Mode::kAdd;
  if ((out.stride | segment.first_row | segment.rows) % 2 == 0) {
    float2 before[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      before[i] = adding && exists(place(i), 0) ? load<float2>(address(place(i))) : float2{0, 0};
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      if (exists(place(i), 0))
        store(address(place(i)),
              float2{before[i].x + sums[i].x * units[i], before[i].y + sums[i].y * units[i]});
  } else {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      float* target = address(place(i / 2)) + i % 2;
      const float value = (i % 2 == 0 ? sums[i / 2].x : sums[i / 2].y) * units[i / 2];
      if (exists(place(i / 2), i % 2)) *target = adding ? *target + value : value;
    }
  }
}

GPU_INLINE void emit(const HalfRows& x, const Segment& segment, const Output& out, float2 sum,
                     Place at) {
  const float2 sums[] = {sum};
  emit(x, segment, out, sums, [&](int) { return at; });
}

}  // namespace tessera::gpu
