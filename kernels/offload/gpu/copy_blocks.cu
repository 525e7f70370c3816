#include "kernels/arch/gpu/intrinsics.cuh"
#include "kernels/offload/gpu/copy_blocks.h"

namespace tessera::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kLoads = 4;  // In flight in each thread, to cover the link's latency.

__global__ void __launch_bounds__(kThreads)
    copy_blocks_kernel(Blocks to, Blocks from, BlockCount count, int words) {
  begin_kernel();
  constexpr int kRunWords = kLoads * kThreads;
  const int runs = ceil_div(words, kRunWords);  // Of a block.
  for (int run = blockIdx.x, end = runs * count.get(); run < end; run += gridDim.x) {
    const auto* source = reinterpret_cast<const Words<4>*>(from.at(run / runs));
    auto* target = reinterpret_cast<Words<4>*>(to.at(run / runs));
    const int first = run % runs * kRunWords + threadIdx.x;
    Words<4> loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) loaded[i] = source[min(first + i * kThreads, words - 1)];
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      if (first + i * kThreads < words) target[first + i * kThreads] = loaded[i];
  }
}

}  // namespace

void copy_blocks(Stream& stream, Blocks to, Blocks from, BlockCount count, size_t bytes) {
  stream.launch(copy_blocks_kernel, {dim3(2 * stream.multiprocessors), kThreads}, to, from, count,
                static_cast<int>(bytes / sizeof(Words<4>)));
}

}  // namespace tessera::gpu
