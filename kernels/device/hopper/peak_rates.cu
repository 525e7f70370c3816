// Nothing but wgmma, to measure the tensor cores' peak rate.
#include "kernels/arch/hopper/tma.cuh"
#include "kernels/arch/hopper/wgmma.cuh"
#include "kernels/device/cuda/kernels.h"
#include "kernels/device/gpu/peak_rates.cuh"

namespace tessera::gpu {
namespace {

constexpr int kColumns = 256;
constexpr int kBytes = kColumns * kPanelRowBytes;

__global__ void __launch_bounds__(2 * kWarpgroup, 1) peak_rate_kernel(float* sink) {
  fill_with_noise(aligned_shared(), kBytes);
  publish_shared();
  __syncthreads();
  await_inputs();
  const auto a = load<uint4>(aligned_shared() + sizeof(uint4) * threadIdx.x);
  float sums[kColumns / 2];
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) sums[i] = 0;
#pragma unroll 1
  for (int round = 0; round < kPeakRounds; ++round) {
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < 4; ++step)
      wgmma(sums, a, Descriptor::of(aligned_shared()) + 32 * step);
    wgmma_commit();
    wgmma_wait<0>();
  }
  float total = 0;
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) total += sums[i];
  sink[blockIdx.x * blockDim.x + threadIdx.x] = total;
}

}  // namespace

double load_wgmma(Stream& stream) {
  stream.launch(peak_rate_kernel, {dim3(stream.multiprocessors), 2 * kWarpgroup, kBytes},
                static_cast<float*>(stream.scratch));
  return 2.0 * 128 * kColumns * kPanelCols * kPeakRounds * stream.multiprocessors;
}

}  // namespace tessera::gpu
