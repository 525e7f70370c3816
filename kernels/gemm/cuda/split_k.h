// The arithmetic that all of NVIDIA's decode GEMMs share, so that a token gets the same bits from
// each. The columns are cut into splits, by the matrix and the card alone. A strip's sum over a
// split is one chain of f16 MMAs from zero, and the splits' sums are added in order. If there are
// many, they are first added in pairs, so that a wide batch needs to store only half as many.
#pragma once

#include "kernels/gemm/gpu/gemm.h"

namespace tessera::gpu {

inline constexpr int kStaticBytes = 2 << 10;  // Of shared memory, with the system's own.
inline constexpr int kGemvWarps = 16;         // That a block needs to hide their latency.
inline constexpr int kSplitTiles = 4;         // Splits start on a slab of any layout.

// Shared memory that keeps a second block of the kernel off a multiprocessor. Blocks that launch
// early go wherever they fit, and two on one would leave another idle.
inline int exclusive_bytes(const Stream& stream) { return stream.shared_bytes / 2; }

struct SplitK {
  static constexpr int kMaxUnpaired = 4;

  int count = 1;
  int tiles = 0;  // In each but the last.

  static constexpr SplitK whole(const Segment& segment) {
    return {1, round_up(segment.col_tiles, kSplitTiles)};
  }
  // For a matrix of so many strips in all.
  static SplitK of(const Stream& stream, const Segment& segment, int strips,
                   int max_count = 2 * kMaxUnpaired);

  constexpr bool paired() const { return count > kMaxUnpaired; }
  // The ranges of columns whose sums are added in order.
  constexpr SplitK outer() const {
    return paired() ? SplitK{ceil_div(count, 2), 2 * tiles} : *this;
  }

  constexpr int tiles_in(const Segment& segment, int split) const {
    return split + 1 < count ? tiles : segment.col_tiles - split * tiles;
  }
};

// The strips that a GEMM computes, in each block if the matrix is diagonal. A gated GEMM also
// writes the zeros that pad its result.
int strips_to_compute(const Gemm& gemm, const Segment& segment);

// Finishes a GEMM from its splits' sums: for each segment in turn, [split, token, padded row].
void finish_splits(Stream& stream, const Gemm& gemm, const float* partial, int splits);

// For a few tokens. False if the split-K GEMM would be faster, or they do not fit in shared memory.
bool try_gemv(Stream& stream, const Gemm& gemm);

}  // namespace tessera::gpu
