// arch/hip/builtins.cuh for NVIDIA cards, so that a test build can run AMD's kernels. It knows the
// lane maps of emulated_lanes.h, and nothing of how the kernels use them.
#pragma once

#include "kernels/arch/cuda/emulated_lanes.h"
#include "kernels/arch/gpu/fragments.cuh"

namespace tessera::gpu::amd {

inline constexpr unsigned kWholeWave = 0xffffffff;

GPU_INLINE uint32_t swap_halves(uint32_t value) { return shuffle_xor(value, 16); }

GPU_INLINE float dot2(uint32_t a, uint32_t b, float c) {
  const float2 x = unpack_halves(a);
  const float2 y = unpack_halves(b);
  return fmaf(x.y, y.y, fmaf(x.x, y.x, c));
}

GPU_INLINE float add_products(uint32_t a, uint32_t b, float c) { return dot2(a, b, c); }

GPU_INLINE int add_products(uint32_t a, uint32_t b, int c) {
  return __dp4a(static_cast<int>(a), static_cast<int>(b), c);
}

template <int kCount>
GPU_INLINE bool halves_agree(const Words<kCount>& operand) {
  uint32_t difference = 0;
#pragma unroll
  for (const uint32_t word : operand.at) difference |= word ^ swap_halves(word);
  return __all_sync(kWholeWave, difference == 0);
}

// The emulated WMMA. It is out of line so that one copy serves all call sites and the build is
// short.
template <class Lanes, int kCount, class T>
__device__ __noinline__ Sums<T> wmma(Words<kCount> a, Words<kCount> b, Sums<T> c) {
#pragma unroll
  for (int k = 0; k < 16; k += Lanes::kPerRegister) {
    const auto element = [k](const Words<kCount>& operand, int i) {
      return __shfl_sync(kWholeWave, operand.at[Lanes::operand_register(k)],
                         Lanes::operand_lane(i, k));
    };
    const uint32_t column = element(b, lane_id() % 16);
#pragma unroll
    for (int reg = 0; reg < kLaneSums; ++reg)
      c.at[reg] = add_products(element(a, Lanes::result_row(lane_id(), reg)), column, c.at[reg]);
  }
  // If the half-waves disagree, the hardware's result is undefined. These bits are NaN, or a sum
  // far out of range.
  if (Lanes::kRepeated && !(halves_agree(a) && halves_agree(b))) {
#pragma unroll
    for (T& sum : c.at) sum = bits_as<T>(0x7fffffff);
  }
  return c;
}

GPU_INLINE Sums<float> wmma_f16_gfx11(Words<8> a, Words<8> b, Sums<float> c) {
  return wmma<Gfx11Lanes<2>>(a, b, c);
}

GPU_INLINE Sums<int> wmma_i8_gfx11(Words<4> a, Words<4> b, Sums<int> c) {
  return wmma<Gfx11Lanes<1>>(a, b, c);
}

GPU_INLINE Sums<float> wmma_f16_gfx12(Words<4> a, Words<4> b, Sums<float> c) {
  return wmma<Gfx12Lanes<2>>(a, b, c);
}

GPU_INLINE Sums<int> wmma_i8_gfx12(Words<2> a, Words<2> b, Sums<int> c) {
  return wmma<Gfx12Lanes<1>>(a, b, c);
}

}  // namespace tessera::gpu::amd
