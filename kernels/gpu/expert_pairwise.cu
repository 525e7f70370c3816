// The portable mixture for a few rows. AMD's sets use it too: their memory is the limit.
#include "kernels/gpu/expert_pairwise.cuh"
#include "kernels/gpu/linear_strip.cuh"

namespace tessera::gpu {
namespace {

struct FloatDot {
  template <class Tile>
  GPU_INLINE static void add(const Segment& segment, const uint8_t* strip, int slab,
                             const uint16_t* token, float (&sums)[2]) {
    constexpr int kTiles = Tile::kSlabTiles;
    const int first = slab * kTiles;
    Tile tiles[kTiles];
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      tiles[i].read(segment, strip, min(first + i, segment.col_tiles - 1), lane_id());
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      if (first + i >= segment.col_tiles) break;
      const float2 part = float_dot(tiles[i], segment, token + (first + i) * kTileCols);
      sums[0] += part.x;
      sums[1] += part.y;
    }
  }
};

}  // namespace

void mix_pairwise_scalar(Queue& queue, const Pairwise& mixture) {
  queue.note("experts/pairwise-scalar");
  mix_pairwise<FloatDot>(queue, mixture);
}

}  // namespace tessera::gpu
