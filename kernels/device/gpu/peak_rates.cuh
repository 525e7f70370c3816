// Kernels that do nothing but one kind of work, to measure a card's peak rates.
#pragma once

#include "kernels/arch/gpu/fragments.cuh"
#include "kernels/device/gpu/stream.h"

namespace tessera::gpu {

// Halves between -2 and 2. Zeros would draw less power than real data, and so run faster.
GPU_INLINE void fill_with_noise(uint8_t* shared, int bytes) {
  for (int i = threadIdx.x; i < bytes / 4; i += blockDim.x) {
    const uint32_t bits = (i + 1) * 0x9e3779b9U;
    store(shared + 4 * i, ((bits ^ bits >> 15) * 0x85ebca6bU & 0x8fff8fff) | 0x30003000);
  }
}

inline constexpr int kPeakRounds = 4096;
inline constexpr int kPeakSide = 3;  // A warp multiplies this many fragments by as many.

template <class MmaTraits, class T>
__global__ void __launch_bounds__(256) matrix_ceiling_kernel(T* sink) {
  const SharedTile<128> tile{dynamic_shared()};
  fill_with_noise(tile.data, kFragmentRows * 128);
  __syncthreads();
  await_inputs();
  typename MmaTraits::Fragment left[kPeakSide], right[kPeakSide];
#pragma unroll
  for (int i = 0; i < kPeakSide; ++i) {
    left[i] = MmaTraits::load_left(tile, 0, 2 * i);
    right[i] = MmaTraits::load_right(tile, 0, 2 * i + 2);
  }
  Sums<T> sums[kPeakSide * kPeakSide] = {};
#pragma unroll 1
  for (int round = 0; round < kPeakRounds; ++round) {
#pragma unroll
    for (int i = 0; i < kPeakSide * kPeakSide; ++i) {
      if constexpr (std::is_same_v<T, float>)
        MmaTraits::multiply(sums[i], left[i / kPeakSide], right[i % kPeakSide]);
      else
        MmaTraits::multiply_bytes(sums[i], left[i / kPeakSide], right[i % kPeakSide]);
    }
  }
  T total = 0;
#pragma unroll
  for (const Sums<T>& tile_sums : sums)
#pragma unroll
    for (const T sum : tile_sums.at) total += sum;
  sink[blockIdx.x * blockDim.x + threadIdx.x] = total;
}

// A KernelSet::Load: f16 MMAs for float, int8 for int.
template <class MmaTraits, class T>
double load_mma_peak(Stream& stream) {
  const Grid grid{dim3(2 * stream.multiprocessors), 256, kFragmentRows * 128};
  stream.launch(matrix_ceiling_kernel<MmaTraits, T>, grid, static_cast<T*>(stream.scratch));
  const int depth = std::is_same_v<T, float> ? 16 : 32;
  return 2.0 * kFragmentRows * kFragmentRows * depth * kPeakSide * kPeakSide * kPeakRounds *
         grid.blocks.x * (grid.threads / kWarp);
}

}  // namespace tessera::gpu
