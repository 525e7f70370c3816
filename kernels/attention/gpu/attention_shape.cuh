// How attention_tiled.cuh divides its work, for each head size.
#pragma once

#include <algorithm>

#include "kernels/arch/gpu/fragments.cuh"
#include "kernels/attention/gpu/batch_view.h"

namespace tessera::gpu {

// Shared memory holds the queries, the ring and then what the keys' loader needs. If the head is
// sliced, the queries move to registers: a split then keeps its slices' scores in their place, and
// in prefill they only pass through the ring.
template <class MmaTraits, int kSize_, bool kSplit_, bool kConverts_ = false>
struct AttentionShape {
  // Latent keys are their values, and then RoPE columns that only the scores read.
  static constexpr int kKeySize = kSize_, kSize = value_size(kSize_);
  static constexpr bool kLatent = kKeySize > kSize;
  static constexpr bool kSplit = kSplit_;
  static constexpr bool kConverts = kConverts_;  // Whether the cache may be other than f16.
  static constexpr int kRowBytes = 2 * kKeySize;
  using Tile = SharedTile<kRowBytes>;

  // Stages that wait in registers: see attention_ring.cuh.
  static constexpr int kHeldStages = !MmaTraits::kCopiesAsync ? 1
                                     : !kConverts             ? 0
                                     : kSplit && kSize <= 128 ? 2
                                                              : 1;
  static constexpr int kWidestSlices = !MmaTraits::kCopiesAsync ? (kSplit ? 8 : 4)
                                       : kSplit || kConverts    ? 4
                                                                : 2;
  static constexpr int kSlices = kSize == 512 ? kWidestSlices : kSize == 256 && kSplit ? 4 : 1;
  // Keys in one round.
  static constexpr int kKeys = std::clamp((kSplit ? 8192 : 4096) / kSize, 16, 64);
  static constexpr int kBuffers = kSplit && kHeldStages == 0 ? MmaTraits::kKeyBuffers : 2;
  static constexpr bool kQueriesInRing = kSlices > 1 && !kSplit;
  static constexpr int kQueries =
      kSplit ? kSplitKvQueries : std::min(kPrefillQueries, 128 * kPrefillQueries / kSize);
  static_assert(!kQueriesInRing || kQueries <= kBuffers * kKeys);

  // Fragments of 16 x 16 for each warp.
  static constexpr int kRowTiles = kSplit || kSize > (kConverts ? 64 : 128)
                                       ? 1
                                       : MmaTraits::kQueryTiles;
  static constexpr int kKeyTiles = kSplit ? 1 : kKeys / kFragmentRows;
  static constexpr int kWidthTiles = kSize / kSlices / kFragmentRows;
  static constexpr int kRopeTiles = ceil_div((kKeySize - kSize) / kFragmentRows, kSlices);
  static constexpr int kTeams = (kSplit ? kKeys : kQueries / kRowTiles) / kFragmentRows;
  static constexpr int kThreads = kTeams * kSlices * kWarp;
  // On a multiprocessor. In one case, eight warps need all of its registers.
  static constexpr int kBlocks = kSize == 512 && kConverts && !kSplit ? 1 : 2;

  static constexpr int kScoresBytes = kSlices > 1 ? kThreads* kKeyTiles * sizeof(Sums<float>) : 0;
  static constexpr int kRingOffset = kQueriesInRing ? kScoresBytes : kQueries * kRowBytes;
  static constexpr int kSharedBytes = kRingOffset + kBuffers * kKeys * kRowBytes;
  static_assert(kScoresBytes <= kRingOffset);
};

}  // namespace tessera::gpu
