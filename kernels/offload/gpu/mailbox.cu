#include <algorithm>

#include "kernels/gemm/gpu/epilogue.cuh"
#include "kernels/offload/gpu/mailbox.cuh"

namespace tessera::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kMaxBlocks = 64;  // Each polls across the link.

__global__ void __launch_bounds__(kThreads)
    post_kernel(Mailbox box, CpuRequest request, HalfRows x) {
  begin_kernel();
  post_request(box, request, x);
}

// The host rewrites pinned memory without the caches knowing, hence `volatile`.
__global__ void __launch_bounds__(kThreads)
    collect_kernel(Mailbox box, HalfRows x, int first_col, int cols, Output out) {
  begin_kernel();
  const auto [ticket, is_open] = *box.tickets;
  if (is_open == 0) return;
  if (threadIdx.x == 0) {
    while (*static_cast<volatile uint32_t*>(&box.header->answered) != ticket) continue;
    __threadfence_system();
  }
  __syncthreads();

  const bool gated = out.mode == Output::Mode::kGated;
  const int width = (gated ? out.gated.stride : cols) - first_col;
  const volatile float* answer = box.output;
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < x.rows * width; i += gridDim.x * kThreads) {
    const size_t row = i / width;
    const int col = first_col + i % width;
    const float value = col < cols ? answer[row * cols + col] : 0;
    if (gated) {
      const float scale = gated_scale(x.row_scales[row], out.gain);
      out.gated.row(row)[col] = to_half(value == 0 ? 0 : value / scale);
      if (col == 0) out.gated.row_scales[row] = scale;
    } else {
      float& target = out.data[row * out.stride + col];
      target = out.mode == Output::Mode::kAdd ? target + value : value;
    }
  }
}

}  // namespace

void post(Stream& stream, const Mailbox& box, const CpuRequest& request, const HalfRows& x) {
  stream.launch(post_kernel, {dim3(1), kThreads}, box, request, x);
}

void collect(Stream& stream, const Mailbox& box, const HalfRows& x, int first_col, int cols,
             const Output& out) {
  const int blocks = std::min(ceil_div(x.rows * (cols - first_col), kThreads), kMaxBlocks);
  stream.note("offload/cpu");
  stream.launch(collect_kernel, {dim3(blocks), kThreads}, box, x, first_col, cols, out);
}

}  // namespace tessera::gpu
