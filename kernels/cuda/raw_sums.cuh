// The sums of one token with a slab's raw codes, for the kernels that dequantise nothing.
//
// One token would leave seven of mma.sync's eight columns idle, so each column takes one group of
// the slab. Lane 4p + t then gets columns 2t and 2t + 1, which are the groups of tile t.
#pragma once

#include "kernels/cuda/mma.cuh"
#include "kernels/gpu/tiles.cuh"

namespace tessera::gpu {

struct RawSums {
  GPU_INLINE static uint4 ones() { return {0x3c003c00, 0x3c003c00, 0x3c003c00, 0x3c003c00}; }

  float dots[2][4] = {};    // Of a group's first and of its second step.
  float totals[2][4] = {};  // The same for weights of 1.

  // `own` has the scales of the lane's tile.
  template <class Tile>
  GPU_INLINE void add_scaled(const Tile& own, float (&sums)[2]) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
#pragma unroll
      for (int group = 0; group < 2; ++group) {
        const int at = 2 * side + group;
        const int step = 2 * group;
        if constexpr (!Tile::kQuantised)
          sums[side] += dots[0][at] + dots[1][at];
        else if constexpr (Tile::kRawSteps == 2)
          sums[side] += own.scaled(step, side, dots[0][at] + dots[1][at],
                                   totals[0][group] + totals[1][group]);
        else
          sums[side] += own.scaled(step, side, dots[0][at], totals[0][group]) +
                        own.scaled(step + 1, side, dots[1][at], totals[1][group]);
      }
    }
  }
};

}  // namespace tessera::gpu
