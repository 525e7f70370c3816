// DFlash2's convolution, and the ops on a drafter's logits.
//
// Work      A block for each row, or a thread for each value.
// Roofline  At most a few dozen rows, so bound by latency.
#include "kernels/sampling/gpu/sample_logits.cuh"
#include "kernels/speculative/gpu/row_norm.cuh"
#include "kernels/speculative/gpu/speculative.h"

namespace tessera::gpu {
namespace {

constexpr int kRowThreads = 1024;
constexpr int kValueThreads = 256;

struct Convolution {
  Tensor x, out;
  Norm norm;
  int taps;
  const float* base;
  Slice deltas;
  const RowPlace* rows;
  const SpanPlace* spans;
  Write write;
};

__global__ void __launch_bounds__(kRowThreads) convolution_kernel(Convolution p) {
  begin_kernel();
  const int row = blockIdx.x, width = p.x.cols, groups = p.deltas.cols / p.taps;
  const int taps = min(p.taps, row - p.spans[p.rows[row].span].row + 1);
  float* out = p.out.data + static_cast<size_t>(row) * width;
  for (int tap = 0; tap < taps; ++tap) {
    const NormedRow x(p.x.data + static_cast<size_t>(row - tap) * width, width, p.norm);
    const float* deltas = p.deltas.row(row) + tap * groups;
    const bool adds = tap > 0 || p.write == Write::kAdd;
    for (int col = threadIdx.x; col < width; col += kRowThreads)
      out[col] = fmaf(p.base[tap * width + col] + deltas[col / (width / groups)], x[col],
                      adds ? out[col] : 0);
  }
}

__global__ void multiply_kernel(MultiplyOp op) {
  begin_kernel();
  const int index = blockIdx.x * kValueThreads + threadIdx.x;
  if (index < op.x.rows * op.x.cols) op.x.data[index] *= op.factors[index];
}

// The best of the logits first, first + step and so on that rank below `limit`.
GPU_INLINE Candidate best_below(const float* logits, int count, int first, int step,
                                Candidate limit) {
  Candidate best = 0;
#pragma unroll 16
  for (int token = first; token < count; token += step) {
    const Candidate own = candidate(logits[token], token);
    best = own < limit ? Max{}(best, own) : best;
  }
  return best;
}

// Each thread holds the best of its own logits. When that wins a round, its warp finds the next.
__global__ void __launch_bounds__(kRowThreads) keep_top_kernel(KeepTopLogitsOp op) {
  begin_kernel();
  const int count = op.logits.cols;
  float* logits = op.logits.data + size_t{blockIdx.x} * count;
  Candidate least = ~Candidate{0};
  Candidate own = best_below(logits, count, threadIdx.x, kRowThreads, least);
  for (int round = 0; round < op.count; ++round) {
    least = block_reduce(own, Max{});
    const int winner = token_of(least) % kRowThreads;
    if (winner / kWarp != warp_id()) continue;
    const Candidate next = warp_reduce(
        best_below(logits, count, winner + lane_id() * kRowThreads, kWarp * kRowThreads, least),
        Max{});
    if (static_cast<int>(threadIdx.x) == winner) own = next;
  }
  __syncthreads();
#pragma unroll 16
  for (int token = threadIdx.x; token < count; token += kRowThreads)
    if (candidate(logits[token], token) < least) logits[token] = kNeverDrafted;
}

__global__ void map_vocabulary_kernel(MapVocabularyOp op) {
  begin_kernel();
  const size_t row = blockIdx.y;
  const int token = blockIdx.x * kValueThreads + threadIdx.x;
  if (token >= op.out.cols) return;
  const int column = op.columns[token];
  op.out.data[row * op.out.cols + token] =
      column < 0 ? kNeverDrafted : op.x.data[row * op.x.cols + column];
}

}  // namespace

void convolve_blocks(Stream& stream, const BlockConvolutionOp& op, const BatchView& batch) {
  stream.launch(convolution_kernel, {dim3(op.x.rows), kRowThreads},
                Convolution{op.x, op.out, op.norm, op.taps, op.base, op.deltas, batch.rows,
                            batch.spans, op.write});
}

void multiply_values(Stream& stream, const MultiplyOp& op) {
  stream.launch(multiply_kernel,
                {dim3(ceil_div(op.x.rows * op.x.cols, kValueThreads)), kValueThreads}, op);
}

void keep_top_logits(Stream& stream, const KeepTopLogitsOp& op) {
  stream.launch(keep_top_kernel, {dim3(op.logits.rows), kRowThreads}, op);
}

void map_vocabulary(Stream& stream, const MapVocabularyOp& op) {
  stream.launch(map_vocabulary_kernel,
                {dim3(ceil_div(op.out.cols, kValueThreads), op.out.rows), kValueThreads}, op);
}

}  // namespace tessera::gpu
