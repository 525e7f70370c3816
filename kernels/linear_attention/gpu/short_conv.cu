// LFM2's short convolution: a block for each token, and then a thread for each column of each
// span's state. Bound by memory.
#include "kernels/linear_attention/gpu/recurrent.h"
#include "kernels/norm/gpu/norm.cuh"

namespace tessera::gpu {
namespace {

constexpr int kStateThreads = 128;

GPU_INLINE void advance(const ConvInputs& inputs, const SpanPlace& span, int col,
                        const StateCheckpoint* checkpoints) {
  ConvColumn<kShortConvTaps, SpanPlace>(inputs, span, col)
      .advance(checkpoints + span.first_checkpoint, span.end_checkpoint - span.first_checkpoint);
}

// If every span is one token, it also advances the state.
__global__ void __launch_bounds__(RowShare::kMaxThreads)
    short_conv_kernel(ShortConv conv, BatchView batch, HalfRows out) {
  start_next_kernel();
  const SpanPlace span = batch.spans[batch.rows[blockIdx.x].span];
  await_inputs();
  store_row(out, blockIdx.x, conv.gates.cols,
            [&](int col) { return conv.result(span, blockIdx.x, col); });
  if (batch.longest_span > 1) return;
  __syncthreads();
#pragma unroll 4
  for (int col = threadIdx.x; col < conv.gates.cols; col += blockDim.x)
    advance(conv.inputs, span, col, batch.checkpoints);
}

// The grid is (span, columns).
__global__ void __launch_bounds__(kStateThreads)
    short_conv_state_kernel(ConvInputs inputs, const SpanPlace* spans,
                            const StateCheckpoint* checkpoints) {
  begin_kernel();
  const SpanPlace span = spans[blockIdx.x];
  const int col = blockIdx.y * kStateThreads + threadIdx.x;
  if (col < inputs.x.cols) advance(inputs, span, col, checkpoints);
}

}  // namespace

void run_short_conv(Stream& stream, const ShortConv& conv, const BatchView& batch,
                    const HalfRows& out) {
  stream.launch(
      short_conv_kernel,
      {dim3(out.rows), RowShare::threads_for(stream.decodes() ? 2 * out.stride : out.stride)}, conv,
      batch, out);
  if (batch.longest_span == 1) return;
  stream.launch(short_conv_state_kernel,
                {dim3(batch.span_count, ceil_div(conv.gates.cols, kStateThreads)), kStateThreads},
                conv.inputs, batch.spans, batch.checkpoints);
}

}  // namespace tessera::gpu
