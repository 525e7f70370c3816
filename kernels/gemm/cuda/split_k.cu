// How a decode GEMM's columns are split, and the kernel that adds up the splits.
#include <algorithm>
#include <utility>

#include "kernels/gemm/cuda/split_k.h"
#include "kernels/gemm/gpu/epilogue.cuh"
#include "kernels/norm/gpu/norm.cuh"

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

// Of four rows, whose first split's sums are at `first`.
GPU_INLINE float4 add_splits(const Reduction& p, const float* first, int padded_rows) {
  float4 parts[SplitK::kMaxUnpaired];
#pragma unroll
  for (int i = 0; i < SplitK::kMaxUnpaired; ++i)
    parts[i] = i < p.splits ? load<float4>(first + i * p.x.rows * padded_rows) : float4{};
  float4 sum{};
#pragma unroll
  for (const float4& part : parts)
    sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
  return sum;
}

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
  const float4 sum = add_splits(p, first, rows);
  const float2 sums[] = {{sum.x, sum.y}, {sum.z, sum.w}};
  emit(p.x, segment, p.out, sums, at, [](int i) { return Place{0, 2 * i}; });
}

// For one segment that is added to whole rows, with a block for each, as in the norm's own kernel.
__global__ void __launch_bounds__(RowShare::kMaxThreads)
    finish_and_normalise_kernel(const __grid_constant__ Reduction p, Norm weights,
                                HalfRows normed) {
  start_next_kernel();
  const int token = blockIdx.x, cols = p.out.stride, rows = p.segments[0].panels() * kPanelRows;
  float* const out = p.out.data + static_cast<size_t>(token) * cols;
  const auto col = [](int i) { return 4 * static_cast<int>(i * blockDim.x + threadIdx.x); };
  RowNorm norm(weights, cols);
  await_inputs();
  const float scale = p.x.row_scales[token];
  const auto stored = [&](int i) { return col(i) < cols ? load<float4>(out + col(i)) : float4{}; };
  const auto finished = [&](int i) -> float4 {
    const int own = min(col(i), cols - 4);
    const float4 sum = add_splits(p, p.partials[0] + token * rows + own, rows);
    const float4 before = load<float4>(out + own);
    if (col(i) >= cols) return {};
    return {fmaf(sum.x, scale, before.x), fmaf(sum.y, scale, before.y),
            fmaf(sum.z, scale, before.z), fmaf(sum.w, scale, before.w)};
  };
  float4 held[RowShare::kHeld];
#pragma unroll
  for (int i = 0; i < RowShare::kHeld; ++i) held[i] = finished(i);
#pragma unroll
  for (int i = 0; i < RowShare::kHeld; ++i)
    if (col(i) < cols) store(out + col(i), held[i]);
#pragma unroll 1
  for (int i = RowShare::kHeld; col(i) < cols; ++i) store(out + col(i), finished(i));
  const float row_scale =
      norm.apply([&](int i) { return held[i]; }, stored, normed.row(token), normed.stride);
  if (threadIdx.x == 0) normed.row_scales[token] = row_scale;
}

// Whether this launch adds to all that Gemm::then normalises.
bool can_fuse_norm(const Gemm& gemm) {
  return gemm.then != nullptr && gemm.out.mode == Output::Mode::kAdd &&
         gemm.then->from.branch.data == nullptr && gemm.then->x.rows == gemm.x.rows &&
         gemm.segments.front().rows == gemm.out.stride;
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
  if (can_fuse_norm(gemm)) {
    const Normed then = std::exchange(*gemm.then, {});
    const HalfRows normed = HalfRows::of(then.workspace);
    stream.note("norm/fused-finish");
    return stream.launch(finish_and_normalise_kernel,
                         {dim3(normed.rows), RowShare::threads_for(normed.stride)}, p, then.norm,
                         normed);
  }
  const dim3 blocks(ceil_div(most_rows, 4 * kThreads), gemm.x.rows, gemm.segments.size());
  stream.launch(finish_splits_kernel, {blocks, kThreads}, p);
}

}  // namespace tessera::gpu
