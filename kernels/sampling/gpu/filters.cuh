// DRY and the filters of kernels/sampling/filters.h, by a block for each row.
//
// Work      A few passes over the row's scores. With top_k, all but two are over a shortlist.
// Numerics  Sums over the shortlist, whose order varies, are in fixed point.
#pragma once

#include "kernels/sampling/filters.h"
#include "kernels/sampling/gpu/top_k.cuh"

namespace tessera::gpu {

// Floats of one sign are ordered like their bits, or in reverse.
GPU_INLINE void atomic_min(float* place, float value) {
  const int bits = bits_as<int>(value);
  if (bits >= 0)
    atomicMin(reinterpret_cast<int*>(place), bits);
  else
    atomicMax(reinterpret_cast<unsigned*>(place), static_cast<unsigned>(bits));
}

GPU_INLINE void penalise_repetition(const SampleRow& row, const float* logits, float* scores,
                                    int vocab) {
  static_assert(kBreakerReach <= kSampleThreads);
  const Dry dry(row);
  const int back = threadIdx.x;
  const int after = back < min(dry.window(), kBreakerReach) ? dry.after_breaker(back) : -1;
  const Candidate nearest = block_reduce(after >= 0 ? candidate(-back, after) : 0, Max{});
  const int longest = nearest != 0 ? min(token_of(nearest), kMaxDryMatch) : kMaxDryMatch;
  if (longest < row.dry.allowed_length) return;
#pragma unroll 1
  for (int distance = 1 + threadIdx.x; distance < dry.window(); distance += kSampleThreads)
    dry.penalise(distance, longest, logits, vocab,
                 [&](Token token, float score) { atomic_min(scores + token, score); });
}

// All threads of the block call each method, and get the same result.
class BlockScores {
 public:
  GPU_INLINE explicit BlockScores(const Logits& all) : all_(all) {
    each([&](float score) {
      own_best_ = fmaxf(own_best_, score);
      own_sum_ += score;
      ++own_count_;
    });
    best_ = block_max(own_best_);
  }

  GPU_INLINE float best() const { return best_; }

  GPU_INLINE float deviation() const {
    const float count = block_reduce(own_count_, Sum{});
    const float mean = block_reduce(own_sum_, Sum{}) / count;
    float squares = 0;
    each([&](float score) { squares += (score - mean) * (score - mean); });
    // Lanes may round these sums differently.
    return block_max(sqrtf(block_reduce(squares, Sum{}) / count));
  }

  // The k-th of the threads' bests bounds that of the row from below.
  GPU_INLINE float narrow(int k, float low) {
    const float bound = find_cut(k, [&](auto add) { add(own_best_, 1); });
    low = fmaxf(fmaxf(low, bound), next_above(kDropped));
    if (own_best_ < low) all_.cells = 0;
    const Shortlist& list = Shortlist::gather(all_, Shortlist::least_with(low),
                                              [](Token /*token*/, float score) { return score; });
    if (list.size <= Shortlist::kCapacity) list_ = &list;
    return fmaxf(low, find_cut(k, [&](auto add) {
                   each([&](float score) { add(score, score >= low ? 1 : 0); });
                 }));
  }

  template <class Value>
  GPU_INLINE float max(Value value) const {
    float most = -INFINITY;
    each([&](float score) { most = fmaxf(most, value(score)); });
    return block_max(most);
  }

  template <class Terms>
  GPU_INLINE auto sum(Terms terms) const {
    decltype(terms(0)) rounded{};
    constexpr int kTerms = sizeof(rounded) / sizeof(float);
    unsigned long long sums[kTerms] = {};
    const auto add = [&](auto& totals, auto convert) {
      each([&](float score) {
        const auto own = terms(score);
#pragma unroll
        for (int i = 0; i < kTerms; ++i) totals[i] += convert(own[i]);
      });
    };
    if (list_ != nullptr) {
      add(sums, [](float term) { return fixed(term); });
    } else {  // A thread's tokens come in a fixed order.
      add(rounded, [](float term) { return term; });
#pragma unroll
      for (int i = 0; i < kTerms; ++i) sums[i] = static_cast<unsigned long long>(rounded[i] * kOne);
    }
#pragma unroll
    for (int i = 0; i < kTerms; ++i)
      rounded[i] = static_cast<float>(block_reduce(sums[i], Sum{})) / kOne;
    return rounded;
  }

  // Radix select would take four passes over the row, and its first would crowd a few bins. So
  // even bins first narrow the search to a shortlist.
  template <class Weigh>
  GPU_INLINE float cut(float share, Weigh weigh, KeyRange likely) const {
    uint32_t wanted = fixed(fmaxf(share, 1 / kOne));
    const auto each_weighted = [&](const BlockScores& scores, auto visit) {
      scores.each([&](float score) {
        const Weighted item = weigh(score);
        visit(item.key, fixed(item.weight));
      });
    };
    BlockScores near = *this;
    if (list_ == nullptr) {
      const float density = kBins / (likely.high - likely.low);
      const auto bin_of = [&](float key) {
        return static_cast<uint32_t>(fminf(fmaxf((likely.high - key) * density, 0), kBins - 1));
      };
      const uint2 passed = find_bin(wanted, [&](auto add) {
        each_weighted(*this, [&](float key, uint32_t weight) { add(bin_of(key), weight); });
      });
      if (passed.x == kBins) return -INFINITY;
      const Shortlist& list = Shortlist::gather(
          all_, Shortlist::least_with(next_above(kDropped)), [&](Token /*token*/, float score) {
            return bin_of(weigh(score).key) == passed.x ? score : -INFINITY;
          });
      if (list.size <= Shortlist::kCapacity) near.list_ = &list, wanted -= passed.y;
    }
    return find_cut(wanted, [&](auto add) { each_weighted(near, add); });
  }

  static constexpr int kLoads = 8;  // In flight.

 private:
  static constexpr float kOne = 0x1p31F;

  GPU_INLINE static uint32_t fixed(float value) {
    return static_cast<uint32_t>(value * kOne + 0.5F);
  }
  GPU_INLINE static float block_max(float value) {
    return score_of(block_reduce(candidate(value, 0), Max{}));
  }

  template <class Visit>
  GPU_INLINE void each(Visit visit) const {
    if (list_ == nullptr)
      return all_.each<kLoads>([&](Token /*token*/, float score) {
        if (score > kDropped) visit(score);
      });
#pragma unroll 1
    for (int i = threadIdx.x; i < list_->size; i += kSampleThreads)
      visit(score_of(list_->items[i]));
  }

  Logits all_;
  const Shortlist* list_ = nullptr;
  float own_best_ = -INFINITY, own_sum_ = 0, own_count_ = 0;
  float best_;
};

GPU_INLINE void drop_tokens(const SampleRow& row, float* scores, int vocab) {
  const Logits all{scores, vocab, (1U << part_count(vocab)) - 1};
  BlockScores own(all);
  if (own.best() == -INFINITY) return;
  const Kept kept = apply_filters(own, row, vocab);
  all.each<BlockScores::kLoads>([&](Token token, float score) {
    if (!kept.has(score)) scores[token] = kDropped;
  });
}

}  // namespace tessera::gpu
