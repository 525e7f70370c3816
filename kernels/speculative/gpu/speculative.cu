// Placing the host's drafts, and the hidden states that a drafter reads.
//
// Work      A block for each row, or for each half of one.
// Roofline  A few rows in decode, so bound by the launch.
#include "kernels/speculative/gpu/row_norm.cuh"
#include "kernels/speculative/gpu/speculative.h"
#include "kernels/speculative/kept_hidden.h"

namespace tessera::gpu {
namespace {

constexpr int kThreads = 1024;
static_assert(kMaxDrafts <= kWarp);

// `out` may be `x`, as each thread keeps to its own columns.
GPU_INLINE void normalise_row(const float* x, int width, Norm norm, float* out) {
  const NormedRow normed(x, width, norm);
  for (int col = threadIdx.x; col < width; col += kThreads) out[col] = normed[col];
}

__global__ void place_drafts_kernel(const Guess* guesses) {
  begin_kernel();
  place_draft(guesses[blockIdx.x], threadIdx.x);
}

__global__ void __launch_bounds__(kThreads)
    keep_hidden_kernel(Tensor x, Norm norm, BatchView batch, StateLayer state, const int32_t* rows,
                       int shift) {
  begin_kernel();
  RowPlace place = batch.rows[rows != nullptr ? rows[blockIdx.x] : blockIdx.x];
  place.position += shift;
  if (place.position < 0) return;
  const SpanPlace span = batch.spans[place.span];
  const auto keep = [&](int slot) {
    normalise_row(x.data + size_t{blockIdx.x} * x.cols, x.cols, norm,
                  kept_hidden(state, slot, place.position, x.cols));
  };
  if (stays_hidden(place.position, span.position + span.tokens)) keep(span.state);
  for (int i = span.first_checkpoint; i < span.end_checkpoint; ++i)
    if (batch.checkpoints[i].position == place.position + 1) keep(batch.checkpoints[i].state_slot);
}

struct MtpInput {
  Tensor embedding, x, out;
  Norm embedding_norm, norm, hidden_norm;
  const RowPlace* rows;
  const SpanPlace* spans;
  StateLayer state;
};

// The grid is (row, half, stream).
__global__ void __launch_bounds__(kThreads) mtp_input_kernel(MtpInput p) {
  begin_kernel();
  const size_t row = blockIdx.x;
  const int width = p.embedding.cols;
  const int all_streams = gridDim.z * width, first = blockIdx.z * width;
  float* out = p.out.data + 2 * (row * all_streams + first) + blockIdx.y * width;
  if (blockIdx.y == 0)
    return normalise_row(p.embedding.data + row * width, width, p.embedding_norm, out);
  const RowPlace place = p.rows[row];
  const SpanPlace span = p.spans[place.span];
  const float* hidden = out;
  if (place.position > span.position)
    normalise_row(p.x.data + (row - 1) * all_streams + first, width, p.norm, out);
  else if (place.position > 0)
    hidden = kept_hidden(p.state, span.state, place.position - 1, all_streams) + first;
  else
    for (int col = threadIdx.x; col < width; col += kThreads) out[col] = 0;
  normalise_row(hidden, width, from_column(p.hidden_norm, first), out);
}

__global__ void __launch_bounds__(kThreads) copy_columns_kernel(CopyColumnsOp op) {
  begin_kernel();
  normalise_row(op.x.row(blockIdx.x), op.x.cols, op.norm,
                op.out.data + size_t{blockIdx.x} * op.out.cols + op.first);
}

}  // namespace

void place_drafts(Stream& stream, const PlaceDraftsOp& op) {
  if (op.count > 0) stream.launch(place_drafts_kernel, {dim3(op.count), kWarp}, op.guesses);
}

void keep_hidden(Stream& stream, const KeepHiddenOp& op, const BatchView& batch) {
  stream.launch(keep_hidden_kernel, {dim3(op.x.rows), kThreads}, op.x, op.norm, batch, op.state,
                op.rows, op.shift);
}

void join_mtp_input(Stream& stream, const MtpInputOp& op, const BatchView& batch) {
  stream.launch(mtp_input_kernel,
                {dim3(op.embedding.rows, 2, op.out.rows / op.embedding.rows), kThreads},
                MtpInput{op.embedding, op.x, op.out, op.embedding_norm, op.norm, op.hidden_norm,
                         batch.rows, batch.spans, op.state});
}

void copy_columns(Stream& stream, const CopyColumnsOp& op) {
  stream.launch(copy_columns_kernel, {dim3(op.out.rows), kThreads}, op);
}

}  // namespace tessera::gpu
