// What makes a product a grouped one: runs of its tokens meet different experts' weights.
#pragma once

#include <cstdint>

namespace tessera::gpu {

// The tokens that one block takes in gemm_scalar(), and in the narrow tiles of launch_tiles().
inline constexpr int kScalarTokens = 8;
inline constexpr int kNarrowTileTokens = 32;

// Pairs of a token and an expert are sorted by expert, and known by their *place* in that order.
// A bundle is some consecutive places of one expert.
struct alignas(16) ExpertTile {
  int expert = 0;
  int first = 0;
  int end = 0;
};

// The product's result has a row for each place. Its segments are the first expert's, and each
// other expert's strips follow those of the one before.
struct Grouping {
  const ExpertTile* expert_tiles =
      nullptr;                       // The widest first and empty ones last. Null: not grouped.
  int count = 0;                     // Of bundles.
  int tokens = 0;                    // The most in one.
  const int32_t* sources = nullptr;  // [place]: a row of the input. Null: the place itself.
  float* row_scales = nullptr;       // [place]: that row's.

  constexpr int source(int place) const { return sources != nullptr ? sources[place] : place; }
};

}  // namespace tessera::gpu
