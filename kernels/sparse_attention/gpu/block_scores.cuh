// The block indexer's scores on matrix units: the sum over up to four heads of relu(query . key).
// See slabs.cuh for `MmaTraits`.
//
// Shapes    queries [token, heads <= 4, 128] f16; keys [page, slot, 128] f16
// Work      A warp holds a run of up to 16 tokens of one span in registers, each head as the rows
//           of an MMA of its own, so the heads' sum stays within a lane. Keys come straight from
//           the cache, 16 at a time. Neighbouring warps have the same keys, if there are many runs.
// Roofline  1,024 FLOP and a score of 4 bytes for each token and key. One token is bound by its
//           keys' 256 bytes each.
#pragma once

#include <algorithm>

#include "kernels/arch/gpu/slabs.cuh"
#include "kernels/sparse_attention/gpu/block_selection.h"
#include "kernels/sparse_attention/gpu/index_tiled.cuh"

namespace tessera::gpu {

inline constexpr int kScoringWarps = 4;
inline constexpr int kPooledSlabs = kPooledKeySize / kSlabColumns;

template <class MmaTraits>
class RunQueries {
 public:
  GPU_INLINE RunQueries(const Scoring& s, const indexer::Run& run) : heads_(s.weights.cols) {
    const auto rows = LaneRows<MmaTraits>::of_left(
        [&](int token) { return s.queries.row(run.first + min(token, run.tokens - 1)); });
#pragma unroll
    for (int head = 0; head < kMaxScoredHeads; ++head)
#pragma unroll
      for (int n = 0; n < kPooledSlabs; ++n) {
        const Slab slab = rows.slab(min(head, heads_ - 1) * kPooledSlabs + n);
#pragma unroll
        for (int f = 0; f < kSlabFragments; ++f) held_[head][n][f] = MmaTraits::left_share(slab, f);
      }
  }

  GPU_INLINE Sums<float> score(const Slab (&keys)[kPooledSlabs]) const {
    Sums<float> dots[kMaxScoredHeads] = {};
#pragma unroll
    for (int n = 0; n < kPooledSlabs; ++n)
#pragma unroll
      for (int f = 0; f < kSlabFragments; ++f) {
        const auto right = MmaTraits::right(keys[n], f);
#pragma unroll
        for (int head = 0; head < kMaxScoredHeads; ++head)
          MmaTraits::multiply(dots[head], MmaTraits::whole(held_[head][n][f]), right);
      }
    Sums<float> scores = {};
#pragma unroll
    for (int head = 0; head < kMaxScoredHeads; ++head)
#pragma unroll
      for (int e = 0; e < kLaneSums; ++e)
        scores.at[e] += head < heads_ ? fmaxf(dots[head].at[e], 0) : 0;
    return scores;
  }

 private:
  int heads_;
  Piece held_[kMaxScoredHeads][kPooledSlabs][kSlabFragments];
};

// Each of the `runs` has `shares` warps, which take its tiles of keys in turn.
template <class MmaTraits>
__global__ void __launch_bounds__(kScoringWarps* kWarp)
    block_scores_kernel(Scoring s, int run_length, int runs, int shares) {
  start_next_kernel();
  const int warp = blockIdx.x * kScoringWarps + uniform_warp_id();
  const indexer::Run run = indexer::find_run(s, run_length, warp % runs);
  int first = warp / runs * kFragmentRows;
  if (warp >= runs * shares || first >= run.keys) return await_inputs();
  const auto find_keys = [&] {
    return LaneRows<MmaTraits>::of_right([&](int key) { return run.key(first + key); });
  };
  LaneRows<MmaTraits> rows = find_keys();
#pragma unroll
  for (int i = 0; i < kSlabPieces; ++i)
    prefetch(rows.at[i % MmaTraits::kLaneRows] + MmaTraits::chunk(i) * kSlabColumns);
  await_inputs();

  const RunQueries<MmaTraits> queries(s, run);
  while (first < run.keys) {
    Slab keys[kPooledSlabs];
#pragma unroll
    for (int n = 0; n < kPooledSlabs; ++n) keys[n] = rows.slab(n);
    float* out = s.out.of(run.first) + first;
    first += shares * kFragmentRows;
    rows = find_keys();
    const Sums<float> scores = queries.score(keys);
#pragma unroll
    for (int e = 0; e < kLaneSums; e += 2)
      if (MmaTraits::row(e) < run.tokens)
        store(out + MmaTraits::row(e) * s.out.stride + MmaTraits::col(e),
              float2{scores.at[e], scores.at[e + 1]});
  }
}

template <class MmaTraits>
void score_blocks(Stream& stream, const Scoring& s) {
  constexpr int kResidentWarps = 8;
  constexpr int kMinShares = 32;  // For one deep sequence among many shallow ones.
  const bool chunks = s.batch.longest_span > 1;
  const int length = chunks ? kFragmentRows : 1;
  const int regular = ceil_div(s.out.rows(), length);
  const int runs = regular + (chunks ? s.batch.span_count : 0);
  const int wanted = kResidentWarps * stream.multiprocessors / regular;
  const int shares = std::min(s.out.stride / kFragmentRows, std::max(wanted, kMinShares));
  stream.note("index/blocks-mma");
  stream.launch(block_scores_kernel<MmaTraits>,
                {dim3(ceil_div(runs * shares, kScoringWarps)), kScoringWarps * kWarp}, s, length,
                runs, shares);
}

}  // namespace tessera::gpu
