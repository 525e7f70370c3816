// How a dense kernel, whose blocks each take a run of tokens, serves a grouped GEMM (MoE) too.
#pragma once

#include "kernels/arch/gpu/intrinsics.cuh"
#include "kernels/gemm/gpu/gemm.h"
#include "kernels/gemm/gpu/grouping.h"

namespace tessera::gpu {

template <int kTokens>
int count_expert_tiles(const Grouping& groups, const HalfRows& x) {
  return groups.expert_tiles != nullptr ? groups.count : ceil_div(x.rows, kTokens);
}

// A dense GEMM counts as one expert's. In a grouped GEMM this waits for the previous kernel.
template <int kTokens>
GPU_INLINE ExpertTile expert_tile_at(const Grouping& groups, const HalfRows& x, int index) {
  if (groups.expert_tiles == nullptr)
    return {0, index * kTokens, min((index + 1) * kTokens, x.rows)};
  await_inputs();
  return groups.expert_tiles[index];
}

// What emit() needs to know of the input.
GPU_INLINE HalfRows row_scales_of(const Grouping& groups, const HalfRows& x,
                                  const ExpertTile& expert_tile) {
  return {.row_scales = groups.expert_tiles != nullptr ? groups.row_scales : x.row_scales,
          .rows = expert_tile.end};
}

// A vendor's kernels for tiles of tokens, in f16 and in int8.
struct TileLaunchers {
  using Launch = void (*)(Stream&, const Gemm&, const Grouping&, const ByteRows&, const Segment&);

  Launch small_halves, large_halves, small_bytes, large_bytes;
};

// Small tiles unpack each weight more often, but they fill the card.
inline bool takes_large_tiles(const Stream& stream, const Gemm& gemm, const Grouping& groups,
                              const Segment& segment) {
  if (groups.expert_tiles != nullptr) return groups.tokens > kSmallTileTokens;
  return 2 * segment.panels() * (gemm.x.rows / 96) > stream.multiprocessors;
}

// The segments in int8 go first, so that the others' launchers may use the scratch memory.
inline void launch_tiles(Stream& stream, const Gemm& gemm, const Grouping& groups,
                         const TileLaunchers& kernels) {
  stream.note(gemm.takes_bytes() ? "gemm/int8-mma" : "gemm/f16-mma");
  normalise_source(stream, gemm);
  const ByteRows bytes = gemm.takes_bytes() ? quantise(stream, gemm.x) : ByteRows{};
  for (const bool in_bytes : {true, false}) {
    for (const Segment& segment : gemm.segments) {
      if (segment.takes_bytes() != in_bytes) continue;
      const bool large = takes_large_tiles(stream, gemm, groups, segment);
      const auto launch = in_bytes ? (large ? kernels.large_bytes : kernels.small_bytes)
                                   : (large ? kernels.large_halves : kernels.small_halves);
      launch(stream, gemm, groups, bytes, segment);
    }
  }
}

}  // namespace tessera::gpu
