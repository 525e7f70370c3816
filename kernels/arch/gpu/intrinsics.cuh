// What device code needs from either vendor, matrix instructions aside.
//
// A warp is 32 lanes everywhere. On a 64-lane AMD card two of them share a wavefront, so portable
// kernels rely only on shuffles of width 32 and on block barriers.
#pragma once

#ifdef TESSERA_HIP
#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>
#else
#include <cuda_fp16.h>
#endif

#include <cstdint>
#include <type_traits>

#define GPU_INLINE __device__ __forceinline__
#define GPU_INLINE_LAMBDA __attribute__((always_inline))

namespace tessera::gpu {

inline constexpr int kWarp = 32;

GPU_INLINE int lane_id() { return threadIdx.x % kWarp; }
GPU_INLINE int warp_id() { return threadIdx.x / kWarp; }

// Tells the compiler that `value`, and so all that derives from it, is warp-uniform.
// Not for portable kernels: on a 64-lane card it is the first warp's for both.
GPU_INLINE int uniform(int value) {
#ifdef TESSERA_HIP
  return __builtin_amdgcn_readfirstlane(value);
#else
  return __shfl_sync(0xffffffff, value, 0);
#endif
}
GPU_INLINE int uniform_warp_id() { return uniform(warp_id()); }

template <int kCount>
struct alignas(kCount >= 4 ? 16 : 4 * kCount) Words {
  uint32_t at[kCount];
};

template <class To, class From>
GPU_INLINE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  // HIP's own memcpy is a loop over bytes, which its compiler does not put together again.
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

template <class T>
GPU_INLINE T load(const void* address) {
  return *static_cast<const T*>(address);
}

// One wide load. Given a struct, AMD's compiler would split it.
template <int kCount = 4>
GPU_INLINE Words<kCount> load_words(const void* address) {
#ifdef TESSERA_HIP
  using Vector = uint32_t __attribute__((ext_vector_type(kCount)));
  return bits_as<Words<kCount>>(load<Vector>(address));
#else
  return load<Words<kCount>>(address);
#endif
}

template <class T>
GPU_INLINE void store(void* address, const T& value) {
  *static_cast<T*>(address) = value;
}

GPU_INLINE uint32_t pack_halves(float low, float high) {
  return bits_as<uint32_t>(__floats2half2_rn(low, high));
}

GPU_INLINE float2 unpack_halves(uint32_t pair) { return __half22float2(bits_as<__half2>(pair)); }

GPU_INLINE uint16_t to_half(float value) { return bits_as<uint16_t>(__float2half_rn(value)); }
GPU_INLINE float from_half(uint16_t bits) { return __half2float(bits_as<__half>(bits)); }

GPU_INLINE __half2 minus(__half2 pair, float value) {
  return __hsub2(pair, __float2half2_rn(value));
}

// Asynchronous copies are slower where source and target lie differently in lines of this size.
inline constexpr int kSharedLineBytes = 128;

GPU_INLINE uint8_t* dynamic_shared() {
  extern __shared__ __align__(kSharedLineBytes) uint4 dynamic_shared_memory[];
  return reinterpret_cast<uint8_t*>(dynamic_shared_memory);
}

#ifdef TESSERA_HIP

template <class T>
GPU_INLINE T shuffle_xor(T value, int mask) {
  return __shfl_xor(value, mask, kWarp);
}

GPU_INLINE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
GPU_INLINE uint32_t and_or(uint32_t x, uint32_t mask, uint32_t bits) { return (x & mask) | bits; }

GPU_INLINE uint32_t permute_by_bytes(uint32_t low, uint32_t high, uint32_t choices) {
  return __builtin_amdgcn_perm(high, low, choices);
}

// HIP's __byte_perm indexes an array.
GPU_INLINE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t choices) {
  const uint32_t pairs = (choices | choices << 8) & 0x00ff00ff;
  return permute_by_bytes(low, high, (pairs | pairs << 4) & 0x07070707);
}

// These copies read even if not `valid`: behind branches, each load would wait for the one before.
GPU_INLINE void copy_async(void* shared, const void* global, bool valid = true) {
  using Vector = uint32_t __attribute__((ext_vector_type(4)));
  store(shared, load<Vector>(global) & (valid ? ~0U : 0U));
}
GPU_INLINE void copy_word_async(void* shared, const void* global, bool valid) {
  store(shared, load<uint32_t>(global) & (valid ? ~0U : 0U));
}
GPU_INLINE void commit_copies() {}
template <int kPending>
GPU_INLINE void await_copies() {}

template <class T>
GPU_INLINE void store_if(bool wanted, T* global, T value) {
  if (wanted) *global = value;
}

template <class T>
GPU_INLINE T* settled(T* global) {
  return global;
}

template <class T>
GPU_INLINE T pinned(T value) {
  asm volatile("" : "+v"(value));
  return value;
}

using UncachedVector = volatile uint32_t __attribute__((ext_vector_type(4)));
GPU_INLINE Words<4> load_uncached(const uint32_t* global) {
  const auto words = *reinterpret_cast<const UncachedVector*>(global);
  return bits_as<Words<4>>(words);
}
GPU_INLINE void store_uncached(uint32_t* global, const Words<4>& words) {
  *reinterpret_cast<UncachedVector*>(global) =
      bits_as<std::remove_volatile_t<UncachedVector>>(words);
}

GPU_INLINE void sync_first_threads(int /*all*/) { __syncthreads(); }
GPU_INLINE void prefetch(const void* /*global*/) {}
GPU_INLINE void start_next_kernel() {}
GPU_INLINE void await_inputs() {}

#else

template <class T>
GPU_INLINE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(0xffffffff, value, mask);
}

GPU_INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// (x & mask) | bits. With two constants the compiler would spend two instructions.
GPU_INLINE uint32_t and_or(uint32_t x, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(bits));
  return x;
}

// Each of the four nibbles of `choices` picks one of the eight bytes.
GPU_INLINE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t choices) {
  return __byte_perm(low, high, choices);
}

// The same with a byte for each choice, as AMD's instruction has it.
GPU_INLINE uint32_t permute_by_bytes(uint32_t low, uint32_t high, uint32_t choices) {
  return __byte_perm(low, high, __byte_perm(choices | choices >> 4, 0, 0x20));
}

GPU_INLINE uint32_t shared_address(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

// Starts to copy 16 bytes, or to write zeros if not `valid`. They must be readable either way.
GPU_INLINE void copy_async(void* shared, const void* global, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(valid ? 16 : 0)
               : "memory");
}

GPU_INLINE void copy_word_async(void* shared, const void* global, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(valid ? 4 : 0)
               : "memory");
}

// Commits this thread's copy_async() calls so far as one group.
GPU_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the newest kPending.
template <int kPending>
GPU_INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// A predicated store. Under an `if`, the compiler would branch around the work for each value.
GPU_INLINE void store_if(bool wanted, uint16_t* global, uint16_t value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b16 [%1], %2; }" ::"r"(int{wanted}),
      "l"(global), "h"(value)
      : "memory");
}

GPU_INLINE void store_if(bool wanted, uint32_t* global, uint32_t value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(int{wanted}),
      "l"(global), "r"(value)
      : "memory");
}

GPU_INLINE void store_if(bool wanted, float2* global, float2 value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }" ::"r"(
                   int{wanted}),
               "l"(global), "f"(value.x), "f"(value.y)
               : "memory");
}

// A base address that the compiler must keep, rather than compute again for each offset from it.
template <class T>
GPU_INLINE T* settled(T* global) {
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

// Keeps AMD's compiler from moving the work on a value far away, at great cost in registers.
template <class T>
GPU_INLINE T pinned(T value) {
  return value;
}

// For memory that the host or another card writes or reads meanwhile.
GPU_INLINE Words<4> load_uncached(const uint32_t* global) {
  Words<4> words;
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "l"(global)
               : "memory");
  return words;
}

GPU_INLINE void store_uncached(uint32_t* global, const Words<4>& words) {
  asm volatile("st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(words.at[0]),
               "r"(words.at[1]), "r"(words.at[2]), "r"(words.at[3])
               : "memory");
}

// A barrier for the first whole warps of a block. AMD's cards have one only for all of them.
GPU_INLINE void sync_first_threads(int count) {
  asm volatile("bar.sync 15, %0;" ::"r"(count) : "memory");
}

// Brings a line into L2. It reads nothing, so it may come before await_inputs().
GPU_INLINE void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Programmatic dependent launch: under Stream::overlap, the next kernel may start once every block
// of this one has called this. It can then prefetch its weights while this one works.
GPU_INLINE void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits for the previous kernel to end. Before this, a kernel may only read what no kernel of the
// step writes, short copies aside (see Stream::just_copied). Every kernel calls it, so that its own
// end implies the end of all before it.
GPU_INLINE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#endif

// Two bytes of `word`, as the halves 1024 + byte.
GPU_INLINE __half2 biased_halves(uint32_t word, int low, int high) {
  return bits_as<__half2>(permute_bytes(word, 0x64646464, 0x4040 | high << 8 | low));
}

// The prologue of a kernel that has nothing to prefetch.
GPU_INLINE void begin_kernel() {
  start_next_kernel();
  await_inputs();
}

struct Sum {
  template <class T>
  GPU_INLINE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  GPU_INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
  GPU_INLINE unsigned long long operator()(unsigned long long a, unsigned long long b) const {
    return a > b ? a : b;
  }
};

// Reduces over each aligned run of kLanes lanes; all of them get the result.
template <int kLanes = kWarp, class T, class Op>
GPU_INLINE T warp_reduce(T value, Op op) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) value = op(value, shuffle_xor(value, mask));
  return value;
}

// Reduces over the whole block, in a fixed order. Zero must be the identity of `op` on these
// values.
template <class T, class Op>
GPU_INLINE T block_reduce(T value, Op op) {
  __shared__ T of_warp[kWarp];
  value = warp_reduce(value, op);
  __syncthreads();
  if (lane_id() == 0) of_warp[warp_id()] = value;
  __syncthreads();
  return warp_reduce(lane_id() * kWarp < blockDim.x ? of_warp[lane_id()] : T{}, op);
}

}  // namespace tessera::gpu
