// What the GEMMs without matrix units share: a lane's dot products along a strip, in f32 from f16
// weights and activations. A `Dots` class has the instructions.
//
// Numerics  A lane adds its products in the order of the columns, for any number of tokens.
#pragma once

#include "kernels/quant/gpu/tiles.cuh"

namespace tessera::gpu {

inline constexpr int kRowPairs = kTileRows / 2;

// Portable. Each FMA is written out, so that no instantiation can round differently.
struct FloatDots {
  const Segment& segment;

  GPU_INLINE explicit FloatDots(const Segment& weights) : segment(weights) {}

  // A step's weights, over unit().
  template <class Tile>
  GPU_INLINE Words<4> weights(const Tile& tile, int step) const {
    return weight_fragment(tile, step, segment);
  }
  GPU_INLINE static float unit() { return 1; }

  GPU_INLINE static float add(uint32_t weights, uint32_t values, float sum) {
    const float2 w = unpack_halves(weights), x = unpack_halves(values);
    return fmaf(w.y, x.y, fmaf(w.x, x.x, sum));
  }
};

// A lane's share of a strip's sums: its two rows, for each token.
template <class Dots, int kTokens>
struct StripSums {
  const Dots& dots;
  const uint16_t* tokens[kTokens];  // Each from the column that meets the strip's first.
  float2 sums[kTokens] = {};

  // For one token, all of a slab's loads come first, so that they overlap.
  template <class Tile>
  GPU_INLINE void add_slab(const uint8_t* strip, int slab) {
    constexpr int kTogether = kTokens == 1 ? Tile::kSlabTiles : 1;
    const Segment& segment = dots.segment;
    const int end = min((slab + 1) * Tile::kSlabTiles, segment.col_tiles);
#pragma unroll 1
    for (int first = slab * Tile::kSlabTiles; first < end; first += kTogether) {
      Tile tiles[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i)
        tiles[i].fetch(segment, strip, min(first + i, end - 1), lane_id());
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        tiles[i].expand(segment);
        if (first + i < end) add_tile(tiles[i], first + i);
      }
    }
  }

  // A token's sums over the four lanes that share them.
  GPU_INLINE float2 total(int token) const {
    return {dots.unit() * warp_reduce<4>(sums[token].x, Sum{}),
            dots.unit() * warp_reduce<4>(sums[token].y, Sum{})};
  }

 private:
  template <class Tile>
  GPU_INLINE void add_tile(const Tile& tile, int index) {
    const unsigned first = index * kTileCols + quad_column(lane_id(), 0);
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      const Words<4> w = dots.weights(tile, step);
#pragma unroll
      for (int i = 0; i < 2 * kTokens; ++i) {
        const int upper = i % 2;
        const auto x = load<uint32_t>(tokens[i / 2] + first + (step * kStepCols + 8 * upper));
        float2& sum = sums[i / 2];
        sum = {Dots::add(w.at[2 * upper], x, sum.x), Dots::add(w.at[2 * upper + 1], x, sum.y)};
      }
    }
  }
};

// In shared memory: a strip's sums for one token, from each warp that has a part of its columns.
template <int kWarps>
class WarpSums {
 public:
  GPU_INLINE void put(float2 total) {
    if (lane_id() % 4 < 2)
      at_[warp_id()][lane_id() / 4][lane_id() % 4] = lane_id() % 4 ? total.y : total.x;
  }

  GPU_INLINE float2 total(int first_warp, int warps, int row_pair) const {
    float2 sum{0, 0};
    for (int warp = first_warp; warp < first_warp + warps; ++warp)
      sum = {sum.x + at_[warp][row_pair][0], sum.y + at_[warp][row_pair][1]};
    return sum;
  }

 private:
  float at_[kWarps][kRowPairs][2];
};

}  // namespace tessera::gpu
