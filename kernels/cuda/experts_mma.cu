// The mixture for a few rows, with raw codes on mma.sync.
#include "kernels/cuda/expert_kernels.h"
#include "kernels/cuda/raw_sums.cuh"
#include "kernels/gpu/expert_pairwise.cuh"

namespace tessera::gpu {
namespace {

// A lane loads its column's group of the token once, and keeps the sums of its own tile.
struct RawDot {
  template <class Tile>
  GPU_INLINE static void add(const Segment& segment, const uint8_t* strip, int index,
                             const uint16_t* token, float (&sums)[2]) {
    constexpr int kTiles = Tile::kSlabTiles;
    constexpr int kApart = 2 / Tile::kRawSteps;
    const int present = Tile::kSharesFactors || kTiles == 1
                            ? kTiles
                            : min(kTiles, segment.col_tiles - index * kTiles);
    const uint8_t* slab = strip + index * Tile::slab_bytes(segment);
    Tile tiles[kTiles];
#pragma unroll
    for (int i = 0; i < kTiles; ++i) tiles[i].fetch(segment, slab, min(i, present - 1), lane_id());
    Tile own;
    own.read_scales(segment, slab, min(lane_id() % 4, present - 1), lane_id());

    const int column = lane_id() / 4;
    const uint16_t* group =
        token + (2 * kTiles * index + column) * kGroupSize + quad_column(lane_id(), 0);
    uint32_t b[kTileSteps][2];  // For a tile's steps: zeros in the columns of its other group.
    RawSums raw;
#pragma unroll
    for (int step = 0; step < 2; ++step) {
#pragma unroll
      for (int upper = 0; upper < 2; ++upper) {
        const uint32_t pair =
            column < 2 * present ? load<uint32_t>(group + step * kStepCols + 8 * upper) : 0;
        b[step][upper] = column % 2 == 0 ? pair : 0;
        b[step + 2][upper] = pair ^ b[step][upper];
      }
      if constexpr (Tile::kQuantised)
        mma_m16n8k16(raw.totals[step], RawSums::ones(), b[step][0] | b[step + 2][0],
                     b[step][1] | b[step + 2][1]);
    }

#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      tiles[i].expand(segment);
      float dots[kApart][4] = {};
#pragma unroll
      for (int step = 0; step < kTileSteps; ++step)
        mma_m16n8k16(dots[step % kApart], bits_as<uint4>(tiles[i].raw_fragment(step, segment)),
                     b[step][0], b[step][1]);
#pragma unroll
      for (int n = 0; n < 4 * kApart; ++n)
        if (i == 0 || lane_id() % 4 == i) raw.dots[n / 4][n % 4] = dots[n / 4][n % 4];
    }
    // A lane without a tile has kept the sums of columns of zeros.
    raw.add_scaled(own, sums);
  }
};

}  // namespace

void mix_pairwise_mma(Queue& queue, const Pairwise& mixture) {
  queue.note("experts/pairwise-mma");
  mix_pairwise<RawDot>(queue, mixture);
}

}  // namespace tessera::gpu
