// How a block goes through a row of logits, and ranks them.
//
// A row is cut into *parts*. A thread's tokens in one part are a *cell*, and it skips the cells
// that can no longer matter.
#pragma once

#include "kernels/arch/gpu/intrinsics.cuh"
#include "kernels/arch/gpu/prefix.cuh"
#include "kernels/device/gpu/runtime.h"
#include "kernels/device/types.h"

namespace tessera::gpu {

inline constexpr int kSampleThreads = 1024;
inline constexpr int kMaxParts = 16;

constexpr int part_tokens(int vocab) {
  return ceil_div(vocab, kMaxParts * kSampleThreads) * kSampleThreads;
}
constexpr int part_count(int vocab) { return ceil_div(vocab, part_tokens(vocab)); }

// Orders like the float it is made from.
GPU_INLINE uint32_t rank_of(float score) {
  const auto bits = bits_as<uint32_t>(score + 0.0F);  // -0 ties with 0.
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

GPU_INLINE float score_of(uint32_t rank) {
  return bits_as<float>(rank >> 31 ? rank & 0x7fffffff : ~rank);
}

// A score and its token, ordered by score and then by lowest id. 0 is none.
using Candidate = unsigned long long;

GPU_INLINE Candidate candidate(float score, Token token) {
  return Candidate{rank_of(score)} << 32 | ~static_cast<uint32_t>(token);
}
GPU_INLINE Token token_of(Candidate c) { return static_cast<Token>(~static_cast<uint32_t>(c)); }
GPU_INLINE float score_of(Candidate c) {
  return c != 0 ? score_of(static_cast<uint32_t>(c >> 32)) : -INFINITY;
}

struct Logits {
  const float* data;
  int count;
  uint32_t cells;  // A bit for each that this thread still visits.

  GPU_INLINE static Logits of(Tensor all, size_t row, uint32_t cells) {
    return {all.data + row * all.cols, all.cols, cells};
  }

  // Calls visit(token, logit) for this thread's cells, in order of id, with kBatch loads in flight.
  template <int kBatch = 4, class Visit>
  GPU_INLINE void each(Visit visit) const {
    const int length = part_tokens(count);
#pragma unroll 1
    for (uint32_t left = cells; left != 0;) {
      const uint32_t carried = left + (left & -left);  // Past the lowest run of cells.
      const int first = (__ffs(left) - 1) * length, end = min((__ffs(carried) - 1) * length, count);
      left &= carried;
#pragma unroll 1
      for (int token = first + threadIdx.x; token < end; token += kBatch * kSampleThreads) {
        float batch[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) batch[i] = data[min(token + i * kSampleThreads, end - 1)];
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          if (token + i * kSampleThreads < end) visit(token + i * kSampleThreads, batch[i]);
      }
    }
  }

  // This thread's best by score(token, logit), if any is above -infinity.
  template <int kBatch = 4, class Score>
  GPU_INLINE Candidate own_best(Score score) const {
    float best = -INFINITY;
    Token winner = -1;
    each<kBatch>([&](Token token, float logit) {
      const float value = score(token, logit);
      if (value > best) best = value, winner = token;
    });
    return winner >= 0 ? candidate(best, winner) : 0;
  }
};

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

// The highest score such that those at or above it weigh at least `wanted`; -infinity if none. Each
// thread's offer(add) calls add(score, weight). It selects by radix, with no sort.
template <class Offer>
GPU_INLINE float find_cut(uint32_t wanted, Offer offer) {
  __shared__ __align__(16) uint32_t bins[kBins];  // From the highest digit down.
  __shared__ uint2 passed;
  uint32_t digits = 0;
#pragma unroll 1
  for (int shift = 32 - kDigitBits; shift >= 0; shift -= kDigitBits) {
    if (threadIdx.x < kBins) bins[threadIdx.x] = 0;
    __syncthreads();
    offer([&](float score, uint32_t weight) {
      const uint32_t own = rank_of(score) >> shift;
      if (weight != 0 && own >> kDigitBits == digits) atomicAdd(&bins[~own % kBins], weight);
    });
    __syncthreads();
    if (warp_id() == 0) {
      const uint2 found = bins_short_of(wanted, bins);
      if (lane_id() == 0) passed = found;
    }
    __syncthreads();
    if (passed.x == kBins) return -INFINITY;
    wanted -= passed.y;
    digits = digits << kDigitBits | (kBins - 1 - passed.x);
  }
  return score_of(digits);
}

}  // namespace tessera::gpu
