// The instructions of RDNA 3 (gfx11) and RDNA 4 (gfx12) that their kernels use, in 32-lane waves.
// arch/cuda/emulated_builtins.cuh has the same functions for NVIDIA cards.
//
// A binary may hold code for several targets. Where one lacks an instruction a trap stands in, and
// cards.cpp never picks that kernel.
#pragma once

#include "kernels/arch/gpu/fragments.cuh"

#if defined(__gfx1100__) || defined(__gfx1101__) || defined(__gfx1102__) || \
    defined(__gfx1103__) || defined(__gfx1150__) || defined(__gfx1151__) || \
    defined(__gfx1152__) || defined(__gfx1153__)
#define TESSERA_GFX11
#elif defined(__gfx1200__) || defined(__gfx1201__)
#define TESSERA_GFX12
#endif

namespace tessera::gpu::amd {

template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));

// v_permlanex16_b32: the value of the lane 16 away.
GPU_INLINE uint32_t swap_halves([[maybe_unused]] uint32_t value) {
#if defined(TESSERA_GFX11) || defined(TESSERA_GFX12)
  return __builtin_amdgcn_permlanex16(value, value, 0x76543210, 0xfedcba98, false, false);
#else
  __builtin_trap();
#endif
}

// v_dot2_f32_f16: c plus the products of two pairs of halves.
GPU_INLINE float dot2([[maybe_unused]] uint32_t a, [[maybe_unused]] uint32_t b,
                      [[maybe_unused]] float c) {
#if defined(TESSERA_GFX11) || defined(TESSERA_GFX12)
  using Pair = Vector<_Float16, 2>;
  return __builtin_amdgcn_fdot2(bits_as<Pair>(a), bits_as<Pair>(b), c, false);
#else
  __builtin_trap();
#endif
}

// v_wmma_f32_16x16x16_f16 and, with both operands signed, v_wmma_i32_16x16x16_iu8: a b + c. Without
// the scheduling barriers, the compiler does all of a tile's loads first, and spills them.

#ifdef TESSERA_GFX11

GPU_INLINE Sums<float> wmma_f16_gfx11(Words<8> a, Words<8> b, Sums<float> c) {
  using Operand = Vector<_Float16, 16>;
  __builtin_amdgcn_sched_barrier(0);
  return bits_as<Sums<float>>(pinned(__builtin_amdgcn_wmma_f32_16x16x16_f16_w32(
      bits_as<Operand>(a), bits_as<Operand>(b), bits_as<Vector<float, 8>>(c))));
}

GPU_INLINE Sums<int> wmma_i8_gfx11(Words<4> a, Words<4> b, Sums<int> c) {
  using Operand = Vector<int, 4>;
  __builtin_amdgcn_sched_barrier(0);
  return bits_as<Sums<int>>(pinned(__builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(
      true, bits_as<Operand>(a), true, bits_as<Operand>(b), bits_as<Vector<int, 8>>(c), false)));
}

#else

GPU_INLINE Sums<float> wmma_f16_gfx11(Words<8>, Words<8>, Sums<float>) { __builtin_trap(); }
GPU_INLINE Sums<int> wmma_i8_gfx11(Words<4>, Words<4>, Sums<int>) { __builtin_trap(); }

#endif

#ifdef TESSERA_GFX12

GPU_INLINE Sums<float> wmma_f16_gfx12(Words<4> a, Words<4> b, Sums<float> c) {
  using Operand = Vector<_Float16, 8>;
  __builtin_amdgcn_sched_barrier(0);
  return bits_as<Sums<float>>(pinned(__builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(
      bits_as<Operand>(a), bits_as<Operand>(b), bits_as<Vector<float, 8>>(c))));
}

GPU_INLINE Sums<int> wmma_i8_gfx12(Words<2> a, Words<2> b, Sums<int> c) {
  using Operand = Vector<int, 2>;
  __builtin_amdgcn_sched_barrier(0);
  return bits_as<Sums<int>>(pinned(__builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(
      true, bits_as<Operand>(a), true, bits_as<Operand>(b), bits_as<Vector<int, 8>>(c), false)));
}

#else

GPU_INLINE Sums<float> wmma_f16_gfx12(Words<4>, Words<4>, Sums<float>) { __builtin_trap(); }
GPU_INLINE Sums<int> wmma_i8_gfx12(Words<2>, Words<2>, Sums<int>) { __builtin_trap(); }

#endif

}  // namespace tessera::gpu::amd
