// Rounds activations to E4M3, with a block for each row. Bound by memory.
#include <cuda_fp8.h>

#include "kernels/gemm/cuda/fp8_rows.h"
#include "kernels/norm/gpu/norm.cuh"
#include "kernels/quant/gpu/tiles.cuh"

namespace tessera::gpu {
namespace {

constexpr int kMaxThreads = 1024;

// A thread has every blockDim.x-th step of 16 values, and keeps the first in registers.
__global__ void __launch_bounds__(kMaxThreads) fp8_rows_kernel(HalfRows x, HalfRows out) {
  begin_kernel();
  const int row = blockIdx.x, steps = x.stride / kStepCols;
  const float x_scale = x.row_scales[row];
  const auto read = [&](int step) { return load_words<8>(x.row(row) + step * kStepCols); };
  const Words<8> held = threadIdx.x < steps ? read(threadIdx.x) : Words<8>{};
  const auto each_step = [&](auto visit) {
    if (threadIdx.x < steps) visit(threadIdx.x, held);
#pragma unroll 1
    for (int step = threadIdx.x + blockDim.x; step < steps; step += blockDim.x)
      visit(step, read(step));
  };

  float squares = 0;
  each_step([&](int /*step*/, const Words<8>& pairs) {
#pragma unroll
    for (const uint32_t pair : pairs.at) {
      const float2 v = unpack_halves(pair);
      squares = fmaf(v.x, v.x, fmaf(v.y, v.y, squares));
    }
  });
  const float scale = row_scale_for(sqrtf(block_reduce(squares, Sum{})));
  const float gain = __fdividef(1 / kFp8RowsUnit, scale);
  each_step([&](int step, const Words<8>& pairs) {
    const auto two = [&](float low, float high) -> uint32_t {
      return __nv_cvt_float2_to_fp8x2({low * gain, high * gain}, __NV_SATFINITE, __NV_E4M3);
    };
    Words<4> quads;
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const float2 near = unpack_halves(pairs.at[t]), far = unpack_halves(pairs.at[t + 4]);
      quads.at[t] = two(near.x, far.x) | two(near.y, far.y) << 16;
    }
    store(out.row(row) + step * kStepCols / 2, quads);
  });
  if (threadIdx.x == 0) out.row_scales[row] = x_scale * scale;
}

}  // namespace

HalfRows fp8_input(Stream& stream, const Gemm& gemm) {
  normalise_source(stream, gemm);
  const HalfRows& x = gemm.x;
  auto* values = static_cast<uint16_t*>(stream.scratch);
  const HalfRows out{reinterpret_cast<float*>(values + static_cast<size_t>(x.rows) * x.stride / 2),
                     values, x.rows, x.stride / 2};
  const int threads = std::min(round_up(x.stride / kStepCols, kWarp), kMaxThreads);
  stream.launch(fp8_rows_kernel, {dim3(x.rows), threads}, x, out);
  return out;
}

}  // namespace tessera::gpu
