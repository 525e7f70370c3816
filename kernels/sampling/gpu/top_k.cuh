// Sampling with top_k, and the likeliest tokens for logprobs. The cells' bests bound the k-th score
// from below, so one visit to a few cells brings all tokens that matter into shared memory.
#pragma once

#include <cfloat>

#include "kernels/sampling/gpu/cuts.cuh"
#include "kernels/sampling/gpu/survey.cuh"

namespace tessera::gpu {

// A block's one list of candidates. Their order varies from run to run, and no result depends on
// it.
struct Shortlist {
  static constexpr int kCapacity = 4096;

  Candidate items[kCapacity];
  int size;  // Counts those that did not fit too.

  // The tokens whose score(token, logit) makes a candidate of at least `least`.
  template <class Score>
  GPU_INLINE static const Shortlist& gather(const Logits& logits, Candidate least, Score score) {
    Shortlist& list = shared();
    __syncthreads();
    if (threadIdx.x == 0) list.size = 0;
    __syncthreads();
    logits.each<kCellLoads>([&](Token token, float logit) {
      const Candidate item = candidate(score(token, logit), token);
      if (item < least) return;
      if (const int place = atomicAdd(&list.size, 1); place < kCapacity) list.items[place] = item;
    });
    __syncthreads();
    return list;
  }

  GPU_INLINE static Candidate least_with(float score) { return Candidate{rank_of(score)} << 32; }

 private:
  static constexpr int kCellLoads = 6;

  GPU_INLINE static Shortlist& shared() {
    __shared__ Shortlist list;
    return list;
  }
};

class TopKSampler {
 public:
  GPU_INLINE TopKSampler(const Logits& logits, const Survey& survey, const Distribution& scores)
      : scores_(bounded(scores, survey, logits.count)),
        logits_(logits.reaching(survey.best_scores, scores_.cut)),
        list_(Shortlist::gather(
            logits_, Shortlist::least_with(scores_.cut),
            [&](Token token, float logit) { return adjusted_score(scores.row, token, logit); })) {}

  GPU_INLINE Candidate draw() {
    const SampleRow& row = scores_.row;
    raise_cut(row.top_k, [&](float score) -> uint32_t { return score >= scores_.cut; });
    if (row.top_p < 1) {
      const float scale = kTotalMass / total_mass();
      raise_cut(static_cast<uint32_t>(fmaxf(row.top_p * kTotalMass, 1)), [&](float score) {
        return static_cast<uint32_t>(scores_.mass(score) * scale + 0.5F);
      });
    }
    scores_.apply_min_p();
    Candidate own = 0;
    each([&](Token token, float score) {
      if (score >= scores_.cut) own = Max{}(own, candidate(scores_.noisy(token, score), token));
    });
    return block_reduce(own, Max{});
  }

 private:
  static constexpr float kTotalMass = 0x1p31F;

  GPU_INLINE static Distribution bounded(Distribution scores, const Survey& survey, int vocab) {
    scores.raise_cut(-FLT_MAX);  // Keeps banned tokens off the list.
    scores.raise_cut(bound_of_kth(survey.best_scores, vocab, scores.row.top_k));
    return scores;
  }

  // Calls visit(token, score). Only a huge k, or thousands of ties, send it back to the logits.
  template <class Visit>
  GPU_INLINE void each(Visit visit) const {
    if (list_.size > Shortlist::kCapacity)
      return logits_.each([&](Token token, float logit) {
        visit(token, adjusted_score(scores_.row, token, logit));
      });
#pragma unroll 1
    for (int i = threadIdx.x; i < list_.size; i += kSampleThreads)
      visit(token_of(list_.items[i]), score_of(list_.items[i]));
  }

  // In fixed point, as the list's order varies.
  GPU_INLINE float total_mass() const {
    unsigned long long total = 0;
    each([&](Token, float score) {
      total += static_cast<uint32_t>(scores_.mass(score) * kTotalMass + 0.5F);
    });
    return static_cast<float>(block_reduce(total, Sum{})) / kTotalMass;
  }

  template <class Weigh>
  GPU_INLINE void raise_cut(uint32_t wanted, Weigh weigh) {
    if (list_.size <= kFewScores) {
      const float own = threadIdx.x < list_.size ? score_of(list_.items[threadIdx.x]) : -INFINITY;
      scores_.raise_cut(find_cut_of_few(wanted, list_.size, threadIdx.x, {own, weigh(own)}));
    } else {
      scores_.raise_cut(find_cut(
          wanted, [&](auto add) { each([&](Token, float score) { add(score, weigh(score)); }); }));
    }
  }

  Distribution scores_;
  const Logits logits_;
  const Shortlist& list_;
};

// Calls report(rank, candidate) for the `count` highest logits, each in some thread.
template <class Report>
GPU_INLINE void find_likeliest(const Logits& logits, const Survey& survey, int count,
                               Report report) {
  const float bound = bound_of_small_k(survey.best_logits, logits.count, count);
  const Logits cells = logits.reaching(survey.best_logits, bound);
  for (Candidate least = Shortlist::least_with(bound);;) {
    const Shortlist& list =
        Shortlist::gather(cells, least, [](Token /*token*/, float logit) { return logit; });
    const int ranked = min(list.size, kFewScores);
    Candidate own = 0;
    int rank = count;
    if (threadIdx.x < ranked) {
      own = list.items[threadIdx.x];
      rank = 0;
#pragma unroll 8
      for (int i = 0; i < ranked; ++i) rank += list.items[i] > own;
    }
    if (list.size == ranked) {
      if (rank < count) report(rank, own);
      return;
    }
    // There are too many, as with ties. Those that were ranked give a higher bound.
    least = block_reduce(rank == count - 1 ? own : 0, Max{});
  }
}

}  // namespace tessera::gpu
