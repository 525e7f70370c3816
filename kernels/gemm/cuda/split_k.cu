// How a decode GEMM's columns are split, and the kernel that adds up the splits.
#include <algorithm>

#include "kernels/gemm/cuda/split_k.h"
#include "kernels/gemm/gpu/epilogue.cuh"

namespace tessera::gpu {
namespace {

constexpr int kThreads = 128;

struct Reduction {
  HalfRows x;
  Output out;
  Segment segments[kLaunchSegments];
  const float* partials[kLaunchSegments];
  int splits;
};

// The grid is (rows, token, segment). A thread has two pairs of rows.
__global__ void finish_splits_kernel(const __grid_constant__ Reduction p) {
  start_next_kernel();
  const Segment& segment = p.segments[blockIdx.z];
  const int rows = segment.panels() * kPanelRows;
  const Place at{static_cast<int>(blockIdx.y),
                 4 * static_cast<int>(blockIdx.x * kThreads + threadIdx.x)};
  const float* first = p.partials[blockIdx.z] + at.token * rows + at.row;
  if (p.out.mode == Output::Mode::kAdd && at.row < segment.rows)
    prefetch(p.out.data + static_cast<size_t>(at.token) * p.out.stride + segment.first_row +
             at.row);
  await_inputs();
  if (at.row >= rows) return;
  float2 sums[2] = {};
  float4 parts[SplitK::kMaxUnpaired];
#pragma unroll
  for (int i = 0; i < SplitK::kMaxUnpaired; ++i)
    parts[i] = i < p.splits ? load<float4>(first + i * p.x.rows * rows) : float4{};
#pragma unroll
  for (const float4& part : parts) {
    sums[0] = {sums[0].x + part.x, sums[0].y + part.y};
    sums[1] = {sums[1].x + part.z, sums[1].y + part.w};
  }
  emit(p.x, segment, p.out, sums, at, [](int i) { return Place{0, 2 * i}; });
}

}  // namespace

// Enough for a GEMV's warps to have one split of one strip each. More would cost wide batches a
// pass over their partial sums.
SplitK SplitK::of(const Stream& stream, const Segment& segment, int strips, int max_count) {
  const int slabs = ceil_div(segment.col_tiles, kSplitTiles);
  const int count = std::clamp(kGemvWarps / ceil_div(strips, stream.multiprocessors), 1, max_count);
  const int each = ceil_div(slabs, count);
  return {ceil_div(slabs, each), each * kSplitTiles};
}

int strips_to_compute(const Gemm& gemm, const Segment& segment) {
  const bool padded = gemm.out.mode == Output::Mode::kGated;
  return (padded ? segment.strips() : ceil_div(segment.rows, kTileRows)) / segment.blocks;
}

void finish_splits(Stream& stream, const Gemm& gemm, const float* partial, int splits) {
  Reduction p{.x = gemm.x, .out = gemm.out, .splits = splits};
  int most_rows = 0;
  for (size_t i = 0; i < gemm.segments.size(); ++i) {
    const int rows = gemm.segments[i].panels() * kPanelRows;
    p.segments[i] = gemm.segments[i];
    p.partials[i] = partial;
    partial += splits * gemm.x.rows * rows;
    most_rows = std::max(most_rows, rows);
  }
  const dim3 blocks(ceil_div(most_rows, 4 * kThreads), gemm.x.rows, gemm.segments.size());
  stream.launch(finish_splits_kernel, {blocks, kThreads}, p);
}

}  // namespace tessera::gpu
