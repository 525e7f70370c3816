// The dot products of one token with a slab's raw codes, for the kernels that dequantise nothing.
//
// One token would leave seven of mma.sync's eight columns idle, so each column takes one group of
// the slab, and is zero for the other tiles. Lane 4p + t gets columns 2t and 2t + 1, which are the
// groups of tile t, and scales those four sums.
#pragma once

#include "kernels/arch/cuda/mma.cuh"
#include "kernels/quant/gpu/tiles.cuh"

namespace tessera::gpu {

// `slab` has `present` tiles, and any bytes after them. `token` is the B operand of a group's two
// steps. Gives the lane's share of its two rows' sums.
template <class Tile>
GPU_INLINE float2 raw_sums(const Segment& segment, const uint8_t* slab, int present, uint4 token) {
  constexpr int kParts = 2 / Tile::kRawSteps;  // Of a group, each with a sum of its own.
  const int own_tile = lane_id() % 4;
  const auto multiply = [](float(&sums)[kParts][4], uint4 first, uint4 second, uint4 by) {
    mma_m16n8k16(sums[0], first, by.x, by.y);
    mma_m16n8k16(sums[kParts - 1], second, by.z, by.w);
  };

  float dots[2][kParts][4] = {};  // For the tiles' first groups, and for their second.
#pragma unroll
  for (int i = 0; i < Tile::kSlabTiles; ++i) {
    Tile tile;
    tile.read(segment, slab, i, lane_id());
    const uint4 by = Tile::kSlabTiles == 1 || lane_id() / 8 == i ? token : uint4{};
#pragma unroll
    for (int group = 0; group < 2; ++group)
      multiply(dots[group], bits_as<uint4>(tile.raw_fragment(2 * group, segment)),
               bits_as<uint4>(tile.raw_fragment(2 * group + 1, segment)), by);
  }

  float sums[2];
  if constexpr (Tile::kQuantised) {
    constexpr uint4 kOnes{0x3c003c00, 0x3c003c00, 0x3c003c00, 0x3c003c00};
    float totals[kParts][4] = {};
    multiply(totals, kOnes, kOnes, token);
    Tile own;
    own.read_scales(segment, slab, own_tile % Tile::kSlabTiles, lane_id());
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      sums[side] = -0.0F;  // Unlike 0, it costs no addition.
#pragma unroll
      for (int n = 0; n < 2 * kParts; ++n)
        sums[side] = own.add_scaled(sums[side], n * Tile::kRawSteps, side,
                                    dots[n / kParts][n % kParts][2 * side + n / kParts],
                                    totals[n % kParts][n / kParts]);
    }
  } else {
#pragma unroll
    for (int side = 0; side < 2; ++side)
      sums[side] = dots[0][0][2 * side] + dots[1][0][2 * side + 1];
  }
  return own_tile < present ? float2{sums[0], sums[1]} : float2{0, 0};
}

}  // namespace tessera::gpu
