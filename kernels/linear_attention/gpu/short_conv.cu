// LFM2's short convolution: a block for each token, and then a thread for each column of each
// span's state. Bound by memory.
#include "kernels/linear_attention/gpu/recurrent.h"
#include "kernels/norm/gpu/norm.cuh"

namespace tessera::gpu {
namespace {

constexpr int kStateThreads = 128;

__global__ void __launch_bounds__(RowShare::kMaxThreads)
    short_conv_kernel(ShortConv conv, const RowPlace* rows, const SpanPlace* spans, HalfRows out) {
  begin_kernel();
  const SpanPlace span = spans[rows[blockIdx.x].span];
  store_row(out, blockIdx.x, conv.gates.cols,
            [&](int col) { return conv.result(span, blockIdx.x, col); });
}

// The grid is (span, columns).
__global__ void __launch_bounds__(kStateThreads)
    short_conv_state_kernel(ConvInputs inputs, const SpanPlace* spans,
                            const StateCheckpoint* checkpoints) {
  begin_kernel();
  const SpanPlace span = spans[blockIdx.x];
  const int col = blockIdx.y * kStateThreads + threadIdx.x;
  if (col >= inputs.x.cols) return;
  ConvColumn<kShortConvTaps, SpanPlace>(inputs, span, col)
      .advance(checkpoints + span.first_checkpoint, span.end_checkpoint - span.first_checkpoint);
}

}  // namespace

void run_short_conv(Stream& stream, const ShortConv& conv, const BatchView& batch,
                    const HalfRows& out) {
  stream.launch(short_conv_kernel, {dim3(out.rows), RowShare::threads_for(out.stride)}, conv,
                batch.rows, batch.spans, out);
  stream.launch(short_conv_state_kernel,
                {dim3(batch.span_count, ceil_div(conv.gates.cols, kStateThreads)), kStateThreads},
                conv.inputs, batch.spans, batch.checkpoints);
}

}  // namespace tessera::gpu
