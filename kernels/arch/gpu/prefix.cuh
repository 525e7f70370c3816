// Exclusive prefix sums over a warp or a block: over the threads before this one, and over all.
#pragma once

#include "kernels/arch/gpu/intrinsics.cuh"

namespace tessera::gpu {

template <class T>
struct Prefix {
  T before, total;
};

template <class T>
GPU_INLINE Prefix<T> warp_prefix(T value) {
  Prefix<T> prefix{0, value};
#pragma unroll
  for (int mask = 1; mask < kWarp; mask *= 2) {
    const T other = shuffle_xor(prefix.total, mask);
    if ((lane_id() & mask) != 0) prefix.before += other;
    prefix.total += other;
  }
  return prefix;
}

// Two calls share their shared memory, so they need a block barrier between them.
template <int kThreads>
GPU_INLINE Prefix<int> block_prefix(int value) {
  __shared__ int of_warp[kThreads / kWarp];
  const Prefix<int> in_warp = warp_prefix(value);
  if (lane_id() == 0) of_warp[warp_id()] = in_warp.total;
  __syncthreads();
  Prefix<int> prefix{in_warp.before, 0};
#pragma unroll
  for (int warp = 0; warp < kThreads / kWarp; ++warp) {
    if (warp < warp_id()) prefix.before += of_warp[warp];
    prefix.total += of_warp[warp];
  }
  return prefix;
}

}  // namespace tessera::gpu
