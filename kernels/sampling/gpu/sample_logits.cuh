// How a block goes through a row of logits, and ranks them.
//
// A row is cut into *parts*. A thread's tokens in one part are a *cell*, and it skips the cells
// that can no longer matter.
#pragma once

#include "kernels/arch/gpu/intrinsics.cuh"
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

GPU_INLINE float next_above(float score) { return score_of(rank_of(score) + 1); }

// A score and its token, ordered by score and then by lowest id. 0 is none.
using Candidate = unsigned long long;

GPU_INLINE Candidate candidate(float score, Token token) {
  return Candidate{rank_of(score)} << 32 | ~static_cast<uint32_t>(token);
}
GPU_INLINE Token token_of(Candidate c) { return static_cast<Token>(~static_cast<uint32_t>(c)); }
GPU_INLINE float score_of(Candidate c) {
  return c != 0 ? score_of(static_cast<uint32_t>(c >> 32)) : -INFINITY;
}

// A value for each cell of a row.
using CellValues = float[kMaxParts][kSampleThreads];

struct Logits {
  const float* data;
  int count;
  uint32_t cells;  // A bit for each that this thread still visits.

  GPU_INLINE static Logits of(Tensor all, size_t row, uint32_t cells) {
    return {all.data + row * all.cols, all.cols, cells};
  }

  // Without the cells for whose part passes(part) is false.
  template <class Passes>
  GPU_INLINE Logits where(Passes passes) const {
    constexpr int kBatch = 4;  // More loads in flight would spill.
    const int last = part_count(count) - 1;
    uint32_t passed = 0;
#pragma unroll 1
    for (int first = 0; first <= last; first += kBatch) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        passed |= uint32_t{passes(min(first + i, last))} << (first + i);
    }
    return {data, count, cells & passed};
  }

  GPU_INLINE Logits reaching(const CellValues& bests, float cut) const {
    return where([&](int part) { return bests[part][threadIdx.x] >= cut; });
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

}  // namespace tessera::gpu
