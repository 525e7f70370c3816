// The small kernels that only experts with biases, or without a gate, need. Bound by memory.
#include "kernels/moe/expert_subset.h"
#include "kernels/moe/gpu/expert_form.cuh"

namespace tessera::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kEach = 4;  // Columns for a thread, so that their loads overlap.

// The grid is (pair, columns).
__global__ void __launch_bounds__(kThreads)
    finish_hidden_kernel(ExpertForm form, const int32_t* experts, RawHidden raw, Output hidden) {
  begin_kernel();
  const int pair = blockIdx.x, expert = experts[pair];
  if (expert == kNoExpert) return;
  const int place = raw.places[pair], width = raw.sums.cols / 2;
  const float x_scale = raw.row_scales[place];  // A power of two, so dividing by it is exact.
  const float* row = raw.sums.data + static_cast<size_t>(place) * raw.sums.cols;
  const auto column = [](int i) -> int {
    return (blockIdx.y * kEach + i) * kThreads + threadIdx.x;
  };
  float2 sums[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int col = min(column(i), width - 1);
    sums[i] = raw.interleaved ? load<float2>(row + 2 * col) : float2{row[col], row[width + col]};
  }
  const float inverse = 1 / x_scale;
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    if (column(i) < hidden.gated.stride)
      store_hidden(hidden, form, {pair, expert, place, column(i)},
                   {sums[i].x * inverse, sums[i].y * inverse}, x_scale);
}

// The grid is (row, columns).
__global__ void __launch_bounds__(kThreads)
    down_biases_kernel(ExpertForm form, Routes routes, Tensor out) {
  begin_kernel();
  const int col = blockIdx.y * kThreads + threadIdx.x;
  if (col >= out.cols) return;
  float* target = out.data + static_cast<size_t>(blockIdx.x) * out.cols + col;
  float sum = *target;
#pragma unroll 4
  for (int slot = 0; slot < routes.top_k; ++slot) {
    const int pair = blockIdx.x * routes.top_k + slot, expert = routes.experts[pair];
    if (expert == kNoExpert) continue;
    const float* bias = form.biases_of(pair, expert) + 2 * form.intermediate_size;
    sum = fmaf(routes.weights[pair], bias[col], sum);
  }
  *target = sum;
}

}  // namespace

void finish_hidden(Stream& stream, const ExpertForm& form, Routes routes, const RawHidden& raw,
                   const Output& hidden) {
  const dim3 blocks(hidden.gated.rows, ceil_div(hidden.gated.stride, kEach * kThreads));
  stream.launch(finish_hidden_kernel, {blocks, kThreads}, form, routes.experts, raw, hidden);
}

void add_down_biases(Stream& stream, const ExpertForm& form, Routes routes, Tensor out) {
  stream.launch(down_biases_kernel, {dim3(out.rows, ceil_div(out.cols, kThreads)), kThreads}, form,
                routes, out);
}

}  // namespace tessera::gpu
