// Top-k by radix select: each token's rows of the highest scores, exactly, in rising order.
//
// Work      One block for each token. Three histograms of 11 bits find the score at the cut, and a
//           scan then puts those above it, and the lowest of those at it, in their places. A thread
//           has 16 consecutive scores of each 8,192; the first 8,192 stay in registers.
//           With too few tokens to fill the card, a launch before it first cuts each whole 8,192
//           down to a shortlist of its best 512.
// Numerics  Only integers are added, so the order of the atomics does not matter.
// Roofline  Bound by latency: a dozen barriers, and four passes over what L2 holds.
#include <algorithm>

#include "kernels/arch/gpu/prefix.cuh"
#include "kernels/sparse_attention/gpu/compressor.h"
#include "kernels/sparse_attention/pooling.h"

namespace tessera::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kHeld = 16;
constexpr int kTile = kThreads * kHeld;
constexpr int kShortlist = 512;
constexpr int kMinShortlists = 2;  // Fewer would save no time.
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
constexpr int kOwnBins = kBins / kThreads;
static_assert(kScorePadding % kHeld == 0);

// Scores as ranks: the lower, the better. What a token cannot see ties for last, and has the
// highest rows.
using Places = Words<kHeld>;

// One token's scores, of which the first `shortlists` tiles have been overwritten with kShortlist
// places and then their rows. Candidates are numbered in the order of their rows.
struct Candidates {
  const float* scores;
  int keys;
  int shortlists;

  GPU_INLINE int count() const { return keys - shortlists * (kTile - kShortlist); }
  GPU_INLINE bool listed(int index) const { return index < shortlists * kShortlist; }
  GPU_INLINE int offset(int index) const {
    return index + min(index / kShortlist, shortlists) * (kTile - kShortlist);
  }
  GPU_INLINE int row(int index) const {
    return listed(index) ? bits_as<int>(scores[offset(index) + kShortlist]) : offset(index);
  }

  GPU_INLINE Places places(int first) const {
    Places places{};
    if (first >= count()) return places;
    places = load<Places>(scores + offset(first));
    if (listed(first)) return places;
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      places.at[i] = first + i < count() ? ~score_rank(bits_as<float>(places.at[i])) : ~0U;
    return places;
  }
};

GPU_INLINE int shortlists_for(int keys) {
  return keys >= kMinShortlists * kTile ? keys / kTile : 0;
}

// The winners are all before `place`, and the first `ties` at it.
struct Cut {
  uint32_t place;
  int ties;
};

class Ranking {
 public:
  GPU_INLINE explicit Ranking(Candidates candidates)
      : candidates_(candidates), held_(candidates.places(own_first(0))) {}

  GPU_INLINE Cut find_cut(int top) const {
    __shared__ Words<kOwnBins> bins[kThreads];
    __shared__ Cut found;
    Cut cut{0, top};
    uint32_t known = 0;
    bins[threadIdx.x] = {};
    __syncthreads();
    for (int left = 32; left > 0; left -= kDigitBits) {
      const int shift = max(left - kDigitBits, 0);
      count_digits(reinterpret_cast<uint32_t*>(bins), shift, known, cut.place);
      __syncthreads();
      const Words<kOwnBins> counts = bins[threadIdx.x];
      bins[threadIdx.x] = {};
      int sum = 0;
#pragma unroll
      for (const uint32_t count : counts.at) sum += count;
      int ties = cut.ties - block_prefix<kThreads>(sum).before;
#pragma unroll
      for (int i = 0; i < kOwnBins; ++i) {
        const int count = counts.at[i];
        if (ties > 0 && ties <= count)
          found = {cut.place | (threadIdx.x * kOwnBins + i) << shift, ties};
        ties -= count;
      }
      __syncthreads();
      cut = found;
      known = ~0U << shift;
    }
    return cut;
  }

  // Calls write(slot, candidate, place) for each, and ends with a barrier.
  template <class Write>
  GPU_INLINE void write_winners(Cut cut, Write write) const {
    constexpr int kTie = 1 << 16;  // One scan counts both kinds.
    int written = 0;
    for (int tile = 0; tile < candidates_.count(); tile += kTile) {
      const Places places = places_in(tile);
      int own = 0;
#pragma unroll
      for (const uint32_t place : places.at)
        own += place < cut.place ? 1 : place == cut.place ? kTie : 0;
      if (own_first(tile) >= candidates_.count()) own = 0;
      const auto [before, total] = block_prefix<kThreads>(own);
      if (own != 0) {
        int ties = cut.ties - before / kTie;
        int slot = written + before % kTie + min(before / kTie, cut.ties);
#pragma unroll
        for (int i = 0; i < kHeld; ++i)
          if (places.at[i] < cut.place || (places.at[i] == cut.place && ties-- > 0))
            write(slot++, own_first(tile) + i, places.at[i]);
      }
      const int tied = min(total / kTie, cut.ties);
      written += total % kTie + tied;
      cut.ties -= tied;
      __syncthreads();
    }
  }

 private:
  GPU_INLINE static int own_first(int tile) { return tile + threadIdx.x * kHeld; }

  GPU_INLINE Places places_in(int tile) const {
    Places places = held_;
    if (tile > 0) places = candidates_.places(own_first(tile));
    return places;
  }

  // Makes a histogram of the places that agree with `prefix` in the `known` bits.
  GPU_INLINE void count_digits(uint32_t* bins, int shift, uint32_t known, uint32_t prefix) const {
    for (int tile = 0; own_first(tile) < candidates_.count(); tile += kTile) {
      const Places places = places_in(tile);
#pragma unroll
      for (const uint32_t place : places.at)
        if ((place & known) == prefix) atomicAdd(&bins[(place >> shift) % kBins], 1U);
    }
  }

  Candidates candidates_;
  Places held_;
};

__global__ void __launch_bounds__(kThreads, 2)
    shortlist_kernel(Scores scores, const RowPlace* tokens) {
  start_next_kernel();
  const int token = scores.first_row + blockIdx.x;
  const int shortlists = shortlists_for(scores.keys_at(tokens[token].position));
  await_inputs();
  for (int tile = blockIdx.y; tile < shortlists; tile += gridDim.y) {
    float* own = scores.of(token) + tile * kTile;
    const Ranking ranking({own, kTile, 0});
    ranking.write_winners(ranking.find_cut(kShortlist), [&](int slot, int index, uint32_t place) {
      own[slot] = bits_as<float>(place);
      own[kShortlist + slot] = bits_as<float>(tile * kTile + index);
    });
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    top_rows_kernel(Scores scores, const RowPlace* tokens, bool shortlisted, int32_t* rows,
                    int32_t* counts) {
  start_next_kernel();
  const int token = scores.first_row + blockIdx.x;
  const int keys = scores.keys_at(tokens[token].position);
  rows += static_cast<size_t>(token) * scores.top;
  await_inputs();
  if (threadIdx.x == 0) counts[token] = min(keys, scores.top);
  if (keys <= scores.top) {
    for (int row = threadIdx.x; row < keys; row += kThreads) rows[row] = row;
    return;
  }
  const Candidates candidates{scores.of(token), keys, shortlisted ? shortlists_for(keys) : 0};
  const Ranking ranking(candidates);
  ranking.write_winners(ranking.find_cut(scores.top),
                        [&](int slot, int index, uint32_t /*place*/) { rows[slot] = index; });
  if (candidates.shortlists == 0) return;
  for (int slot = threadIdx.x; slot < scores.top; slot += kThreads)
    rows[slot] = candidates.row(rows[slot]);
}

}  // namespace

void choose_top(Stream& stream, const Scores& scores, const BatchView& batch, int32_t* rows,
                int32_t* counts) {
  const int blocks_each =
      std::min(scores.stride / kTile, 2 * stream.multiprocessors / scores.rows());
  const bool shortlisted = blocks_each >= kMinShortlists && scores.top <= kShortlist;
  if (shortlisted)
    stream.launch(shortlist_kernel, {dim3(scores.rows(), blocks_each), kThreads}, scores,
                  batch.rows);
  stream.launch(top_rows_kernel, {dim3(scores.rows()), kThreads}, scores, batch.rows, shortlisted,
                rows, counts);
}

}  // namespace tessera::gpu
