// How a block finds a *cut*: the highest score such that those at or above it weigh at least some
// amount, or -infinity if there is none. Weights are integers, so their order does not matter.
#pragma once

#include "kernels/arch/gpu/prefix.cuh"
#include "kernels/sampling/gpu/sample_logits.cuh"

namespace tessera::gpu {

inline constexpr int kDigitBits = 8, kBins = 1 << kDigitBits;

// By one warp: how many of the first bins weigh less than `wanted` together, and their weight.
GPU_INLINE uint2 bins_short_of(uint32_t wanted, const uint32_t* bins) {
  const auto own = load<Words<kBins / kWarp>>(bins + lane_id() * (kBins / kWarp));
  uint32_t sum = 0;
#pragma unroll
  for (const uint32_t bin : own.at) sum += bin;
  uint32_t running = warp_prefix(sum).before, count = 0, weight = 0;
#pragma unroll
  for (const uint32_t bin : own.at) {
    running += bin;
    if (running < wanted) ++count, weight += bin;
  }
  return {warp_reduce(count, Sum{}), warp_reduce(weight, Sum{})};
}

struct alignas(16) Histogram {
  uint32_t bins[kBins];
  uint2 passed;

  GPU_INLINE static Histogram& shared() {
    __shared__ Histogram histogram;
    return histogram;
  }
};

// bins_short_of() for a histogram. Each thread's offer(add) calls add(bin, weight).
template <class Offer>
GPU_INLINE uint2 find_bin(uint32_t wanted, Offer offer) {
  Histogram& shared = Histogram::shared();
  if (threadIdx.x < kBins) shared.bins[threadIdx.x] = 0;
  __syncthreads();
  offer([&](uint32_t bin, uint32_t weight) {
    if (weight != 0) atomicAdd(&shared.bins[bin], weight);
  });
  __syncthreads();
  if (warp_id() == 0) {
    const uint2 found = bins_short_of(wanted, shared.bins);
    if (lane_id() == 0) shared.passed = found;
  }
  __syncthreads();
  return shared.passed;
}

// By radix select. Each thread's offer(add) calls add(score, weight).
template <class Offer>
GPU_INLINE float find_cut(uint32_t wanted, Offer offer) {
  uint32_t digits = 0;
#pragma unroll 1
  for (int shift = 32 - kDigitBits; shift >= 0; shift -= kDigitBits) {
    const uint2 passed = find_bin(wanted, [&](auto add) {
      offer([&](float score, uint32_t weight) {
        const uint32_t own = rank_of(score) >> shift;
        if (own >> kDigitBits == digits) add(~own % kBins, weight);  // From the highest digit down.
      });
    });
    if (passed.x == kBins) return -INFINITY;
    wanted -= passed.y;
    digits = digits << kDigitBits | (kBins - 1 - passed.x);
  }
  return score_of(digits);
}

inline constexpr int kFewScores = 256;

struct alignas(8) WeightedScore {
  float score;
  uint32_t weight;
};

// For up to kFewScores, by comparing all pairs, which takes a quarter of the barriers. Each place
// below `count` is filled by one thread, and the other threads pass a higher one.
GPU_INLINE float find_cut_of_few(uint32_t wanted, int count, int place, WeightedScore offered) {
  __shared__ WeightedScore all[kFewScores];
  if (place < count) all[place] = offered;
  __syncthreads();
  Candidate enough = 0;
  if (threadIdx.x < count) {
    const float own = all[threadIdx.x].score;
    uint32_t weight = 0;
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
      const WeightedScore other = all[i];
      weight += other.score >= own ? other.weight : 0;
    }
    if (weight >= wanted) enough = candidate(own, 0);
  }
  return score_of(block_reduce(enough, Max{}));
}

// The best in all of this thread's cells.
GPU_INLINE float best_of_cells(const CellValues& bests, int vocab) {
  const int last = part_count(vocab) - 1;
  float best = -INFINITY;
#pragma unroll
  for (int part = 0; part < kMaxParts; ++part)
    best = fmaxf(best, bests[min(part, last)][threadIdx.x]);
  return best;
}

// The bests of disjoint sets of tokens are only some of the tokens, so their k-th is a lower bound
// of the row's. It is a close one while there are more sets than k. Here a set is several threads'.
inline constexpr int kBoundLanes = 8, kBoundSets = kSampleThreads / kBoundLanes;

GPU_INLINE float bound_of_small_k(const CellValues& bests, int vocab, int k) {
  const float best = warp_reduce<kBoundLanes>(best_of_cells(bests, vocab), Max{});
  const int place = threadIdx.x % kBoundLanes == 0 ? threadIdx.x / kBoundLanes : kBoundSets;
  return find_cut_of_few(k, kBoundSets, place, {best, 1});
}

// For a larger k, a set is one thread's tokens, or one cell.
GPU_INLINE float bound_of_kth(const CellValues& bests, int vocab, int k) {
  if (k <= kBoundSets * 3 / 4) return bound_of_small_k(bests, vocab, k);
  const float own = best_of_cells(bests, vocab);
  return find_cut(k, [&](auto add) {
    if (k <= kSampleThreads / 2) return add(own, 1);
#pragma unroll 4
    for (int part = 0; part < part_count(vocab); ++part) add(bests[part][threadIdx.x], 1);
  });
}

}  // namespace tessera::gpu
