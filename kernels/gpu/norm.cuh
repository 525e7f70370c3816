// One block normalises one row into f16: for the norm's own kernel, or ahead of a product.
#pragma once

#include "kernels/gpu/intrinsics.cuh"
#include "kernels/gpu/operand.h"

namespace tessera::gpu {

class RowNorm {
 public:
  // Each thread keeps this many float4 in registers. The rest of a wider row is read twice.
  static constexpr int kHeld = 4;

  // Reads only the weights, so it may come before await_inputs(). Without any, rows are converted.
  GPU_INLINE RowNorm(Norm norm, int cols) : norm_(norm), cols_(cols) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = weight(i);
  }

  // Fills `out` up to `stride` and returns its unit. A second row needs a barrier and a new object.
  GPU_INLINE float apply(const float* row, uint16_t* out, int stride) {
    const auto value = [&](int i) {
      return column(i) < cols_ ? load<float4>(row + column(i)) : float4{0, 0, 0, 0};
    };
    float plain = 0;
    float weighted = 0;
    const auto add = [&](float4 v, float4 w) {
      plain += squares(v);
      weighted += squares(times(v, w));
      return times(v, w);
    };
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = add(value(i), held_[i]);
    for (int i = kHeld; column(i) < cols_; ++i) add(value(i), weight(i));
    const float2 totals = block_sums(plain, weighted);

    const float gain = norm_.weight != nullptr ? rsqrtf(totals.x / cols_ + norm_.eps) : 1;
    // The floor keeps the square of a unit within f32, for a row of zeros too.
    const float length = fmaxf(gain * sqrtf(totals.y), 0x1p-20F);
    const float unit =
        bits_as<float>(bits_as<uint32_t>(length) & 0x7f800000) * (2.0F / (1 << kLengthBits));
    const float scale = __fdividef(gain, unit);
    const auto write = [&](int i, float4 v) {
      if (column(i) < stride)
        store(out + column(i),
              uint2{pack_halves(v.x * scale, v.y * scale), pack_halves(v.z * scale, v.w * scale)});
    };
#pragma unroll
    for (int i = 0; i < kHeld; ++i) write(i, held_[i]);
    for (int i = kHeld; column(i) < stride; ++i) write(i, times(value(i), weight(i)));
    return unit;
  }

 private:
  GPU_INLINE static int column(int i) { return 4 * static_cast<int>(i * blockDim.x + threadIdx.x); }
  GPU_INLINE static float squares(float4 v) {
    return v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
  }
  GPU_INLINE static float4 times(float4 a, float4 b) {
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
  }

  GPU_INLINE static float2 block_sums(float a, float b) {
    __shared__ float of_warp[2][kWarp];
    a = warp_reduce(a, Sum{});
    b = warp_reduce(b, Sum{});
    if (lane_id() < 2) of_warp[lane_id()][warp_id()] = lane_id() == 0 ? a : b;
    __syncthreads();
    const bool used = lane_id() * kWarp < blockDim.x;
    return {warp_reduce(used ? of_warp[0][lane_id()] : 0, Sum{}),
            warp_reduce(used ? of_warp[1][lane_id()] : 0, Sum{})};
  }

  GPU_INLINE float4 weight(int i) const {
    return norm_.weight != nullptr && column(i) < cols_ ? load<float4>(norm_.weight + column(i))
                                                        : float4{1, 1, 1, 1};
  }

  Norm norm_;
  int cols_;
  float4 held_[kHeld];
};

}  // namespace tessera::gpu
