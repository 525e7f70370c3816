// The portable GEMM, which every faster one must agree with.
//
// Work      One block for each strip and kTokens tokens. Its warps take the strip's slabs in turn,
//           straight from global memory, and their sums are added in a fixed order.
// Roofline  Every weight is read once for kTokens tokens: bound by memory for a few tokens.
#include "kernels/gemm/gpu/epilogue.cuh"
#include "kernels/gemm/gpu/grouping.cuh"
#include "kernels/gemm/gpu/strip_dots.cuh"
#include "kernels/moe/gpu/expert_kernels.h"

namespace tessera::gpu {
namespace {

constexpr int kWarps = 8;

template <class Tile, int kTokens>
__global__ void __launch_bounds__(kWarps* kWarp)
    float_strip_kernel(HalfRows x, Segment segment, Output out, Grouping groups) {
  __shared__ WarpSums<kWarps> warp_sums[kTokens];
  begin_kernel();
  const ExpertTile expert_tile = expert_tile_at<kTokens>(groups, x, blockIdx.x);
  if (expert_tile.first == expert_tile.end) return;
  const uint8_t* strip = segment.strip(expert_tile.expert * segment.strips() + blockIdx.y);
  const FloatDots dots(segment);
  StripSums<FloatDots, kTokens> own{dots};
#pragma unroll
  for (int i = 0; i < kTokens; ++i)
    own.tokens[i] = x.row(groups.source(min(expert_tile.first + i, expert_tile.end - 1))) +
                    segment.input_tile(blockIdx.y / (kPanelRows / kTileRows)) * kTileCols;
#pragma unroll 1
  for (int slab = warp_id(); slab * Tile::kSlabTiles < segment.col_tiles; slab += kWarps)
    own.template add_slab<Tile>(strip, slab);
#pragma unroll
  for (int i = 0; i < kTokens; ++i) warp_sums[i].put(own.total(i));
  __syncthreads();
  const int token = threadIdx.x / kRowPairs, pair = threadIdx.x % kRowPairs;
  if (token >= kTokens) return;
  emit(row_scales_of(groups, x, expert_tile), segment, out, warp_sums[token].total(0, kWarps, pair),
       {expert_tile.first + token, static_cast<int>(blockIdx.y) * kTileRows + 2 * pair});
}

template <int kTokens>
void multiply(Stream& stream, const Gemm& gemm, const Grouping& groups, const Segment& segment) {
  const dim3 blocks(count_expert_tiles<kTokens>(groups, gemm.x), segment.strips());
  with_tile(segment.layout, [&](auto tag) {
    stream.launch(float_strip_kernel<typename decltype(tag)::Type, kTokens>,
                  {blocks, kWarps * kWarp}, gemm.x, segment, gemm.out, groups);
  });
}

}  // namespace

void grouped_scalar(Stream& stream, const Gemm& gemm, const Grouping& groups) {
  stream.note("gemm/scalar");
  normalise_source(stream, gemm);
  for (const Segment& segment : gemm.segments)
    (gemm.x.rows == 1 && groups.expert_tiles == nullptr
         ? multiply<1>
         : multiply<kScalarTokens>)(stream, gemm, groups, segment);
}

void gemm_scalar(Stream& stream, const Gemm& gemm) { grouped_scalar(stream, gemm, {}); }

}  // namespace tessera::gpu
