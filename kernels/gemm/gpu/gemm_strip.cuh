// The common skeleton of the GEMMs that use no matrix unit.
//
// Work      One block for each strip and kTokens tokens. Its warps take the strip's tiles in turn,
//           straight from global memory, and their sums are added in a fixed order.
// Numerics  That order is the same for every kTokens, and each FMA is written out, so that no
//           instantiation can round differently: a token's bits do not depend on the batch.
// Roofline  Every weight is read once for kTokens tokens: bound by memory for a few tokens.
#pragma once

#include "kernels/gemm/gpu/epilogue.cuh"
#include "kernels/gemm/gpu/grouping.cuh"
#include "kernels/quant/gpu/tiles.cuh"

namespace tessera::gpu {

inline constexpr int kStripWarps = 8;

template <int kTokens>
Grid strip_grid(const HalfRows& x, const Segment& segment, const Grouping& groups = {}) {
  return {dim3(count_expert_tiles<kTokens>(groups, x), segment.strips()), kStripWarps * kWarp};
}

// dot(tile, index, token) gives a lane's share of two rows' sums over a tile, which meets
// tile `index` of the input.
template <class Tile, int kTokens, class Dot>
GPU_INLINE void multiply_strip(const HalfRows& x, const Segment& segment, const Output& out,
                               const Grouping& groups, Dot dot) {
  constexpr int kPairs = kTileRows / 2;
  __shared__ float shares[kStripWarps][kTokens * kPairs][2];
  begin_kernel();

  const ExpertTile expert_tile = expert_tile_at<kTokens>(groups, x, blockIdx.x);
  if (expert_tile.first == expert_tile.end) return;
  const uint8_t* strip = segment.strip(expert_tile.expert * segment.strips() + blockIdx.y);
  const int first_tile = segment.input_tile(blockIdx.y / (kPanelRows / kTileRows));
  float2 sums[kTokens] = {};
  // AMD's compiler cannot unroll a loop of unknown length around a codebook's shuffles.
  constexpr int kUnroll = kTokens == 1 && !Tile::kHasCodebook ? 4 : 1;
#pragma unroll kUnroll
  for (int index = warp_id(); index < segment.col_tiles; index += kStripWarps) {
    Tile tile;
    tile.read(segment, strip, index, lane_id());
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const float2 part = dot(tile, first_tile + index,
                              groups.source(min(expert_tile.first + i, expert_tile.end - 1)));
      sums[i] = {sums[i].x + part.x, sums[i].y + part.y};
    }
  }

#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    const float even = warp_reduce<4>(sums[i].x, Sum{});
    const float odd = warp_reduce<4>(sums[i].y, Sum{});
    if (lane_id() % 4 < 2)
      shares[warp_id()][i * kPairs + lane_id() / 4][lane_id() % 4] =
          lane_id() % 4 == 0 ? even : odd;
  }
  __syncthreads();
  const int item = threadIdx.x;
  if (item >= kTokens * kPairs) return;
  float2 total{0, 0};
  for (const auto& share : shares) total = {total.x + share[item][0], total.y + share[item][1]};
  emit(row_scales_of(groups, x, expert_tile), segment, out, total,
       {expert_tile.first + item / kPairs,
        static_cast<int>(blockIdx.y) * kTileRows + item % kPairs * 2});
}

// A lane's share of two rows' sums over a tile, in f32 from f16 weights and activations.
template <class Tile>
GPU_INLINE float2 float_dot(const Tile& tile, const Segment& segment, const uint16_t* values) {
  float2 sum{0, 0};
#pragma unroll
  for (int pair = 0; pair < 2 * kTileSteps; ++pair) {
    const float2 value =
        unpack_halves(load<uint32_t>(values + quad_column(lane_id(), 0) + 8 * pair));
    const float2 even = unpack_halves(tile.halves(pair / 2, 0, pair % 2, segment));
    const float2 odd = unpack_halves(tile.halves(pair / 2, 1, pair % 2, segment));
    sum.x = fmaf(even.y, value.y, fmaf(even.x, value.x, sum.x));
    sum.y = fmaf(odd.y, value.y, fmaf(odd.x, value.x, sum.y));
  }
  return sum;
}

template <class Tile, int kTokens>
__global__ void __launch_bounds__(kStripWarps* kWarp)
    float_strip_kernel(HalfRows x, Segment segment, Output out, Grouping groups) {
  multiply_strip<Tile, kTokens>(x, segment, out, groups,
                                [&](const Tile& tile, int index, int token) {
                                  return float_dot(tile, segment, x.row(token) + index * kTileCols);
                                });
}

}  // namespace tessera::gpu
