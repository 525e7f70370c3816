// What makes a GEMM a grouped GEMM (MoE): runs of its tokens meet different experts' weights.
#pragma once

#include <cstdint>

namespace tessera::gpu {

// The tokens that one block takes in gemm_scalar(), and in the small tiles of launch_tiles().
inline constexpr int kScalarTokens = 8;
inline constexpr int kSmallTileTokens = 32;

// Pairs of a token and an expert are sorted by expert, and known by their *place* in that order. An
// expert tile is some consecutive places of one expert.
struct alignas(16) ExpertTile {
  int expert = 0;
  int first = 0;
  int end = 0;
};

// A grouped GEMM's result has a row for each place. Its segments are the first expert's, and each
// other expert's strips follow those of the one before.
struct Grouping {
  const ExpertTile* expert_tiles = nullptr;  // Largest first, empty ones last. Null: not grouped.
  int count = 0;                             // Of expert tiles.
  int tokens = 0;                            // The most in one tile.
  const int32_t* sources = nullptr;          // [place]: a row of the input. Null: the place itself.
  float* row_scales = nullptr;               // [place]: that row's.
  // In decode, with tiles of kSmallTileTokens: the tiles of columns in each split. See split_k.h.
  int split_tiles = 0;

  constexpr int source(int place) const { return sources != nullptr ? sources[place] : place; }
};

}  // namespace tessera::gpu
