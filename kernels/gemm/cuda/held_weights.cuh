// Weights that a warp keeps in registers, as the A operands of mma.sync and wgmma.
#pragma once

#include "kernels/quant/gpu/tiles.cuh"

namespace tessera::gpu {

// kTiles tiles of a strip, from `first` on. Past the strip's end its last tile is repeated.
template <int kTiles>
struct HeldWeights {
  static constexpr int kSteps = kTiles * kTileSteps;

  uint4 steps[kSteps];

  // Nothing here waits for f16 weights to arrive.
  template <class Tile>
  GPU_INLINE void read_as(const Segment& segment, int strip, int first) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      Tile tile;
      tile.read(segment, segment.strip(strip), min(first + i, segment.col_tiles - 1), lane_id());
#pragma unroll
      for (int step = 0; step < kTileSteps; ++step)
        steps[i * kTileSteps + step] = bits_as<uint4>(weight_fragment(tile, step, segment));
    }
  }

  GPU_INLINE void read(const Segment& segment, int strip, int first) {
    with_tile(segment.layout, [&](auto tag) GPU_INLINE_LAMBDA {
      read_as<typename decltype(tag)::Type>(segment, strip, first);
    });
  }
};

}  // namespace tessera::gpu
