// Sampling without top_k, by rejection: draw first, and then test the winner against top_p.
//
// A token's noise does not depend on the cut, so a winner inside the nucleus is the nucleus's own
// winner. One outside it rules out every score up to its own, and the draw is repeated above that.
// On average that takes at most 1 - ln(top_p) draws, and few of them go through the whole row.
#pragma once

#include "kernels/sampling/gpu/survey.cuh"

namespace tessera::gpu {

class TopPSampler {
 public:
  // Lane i of each warp has part i, or an empty one.
  GPU_INLINE TopPSampler(const Logits& logits, const SampleRow& row, const Survey& survey,
                         const Part& part, Candidate best)
      : logits_(logits), survey_(survey), part_(part), best_(best), scores_{row, score_of(best)} {}

  GPU_INLINE Token draw() const {
    const Token token = token_of(part_.drawn != 0 ? part_.drawn : best_);
    const float score = score_at(token);
    const Candidate of_part = candidate(scores_.noisy(token, score), token);
    const Candidate of_best =
        candidate(scores_.noisy(token_of(best_), scores_.best), token_of(best_));
    const Candidate of_row = warp_reduce(of_part, Max{});
    Distribution kept = scores_;
    kept.apply_min_p();
    for (;;) {
      Candidate leader = warp_reduce(score >= kept.cut ? of_part : of_best, Max{});
      if (leader < of_row) leader = redraw(kept, leader);
      const Token winner = token_of(leader);
      if (scores_.row.top_p >= 1 || winner == token_of(best_)) return winner;
      const float won = fmaxf(score_at(winner), kept.cut);
      if (won >= scores_.best || in_nucleus(won)) return winner;
      kept.cut = next_above(won);
    }
  }

 private:
  static constexpr float kMassSlack = 2e-5F;  // Exceeds the rounding errors of the histograms.

  GPU_INLINE float score_at(Token token) const {
    return adjusted_score(scores_.row, token, logits_.data[token]);
  }

  // A part's winner that is out may hide a token that beats `leader`, but only in a cell whose
  // bound does.
  GPU_INLINE Candidate redraw(const Distribution& kept, Candidate leader) const {
    const Logits cells = logits_.reaching(survey_.best_scores, kept.cut).where([&](int part) {
      return survey_.draw_bounds[part][threadIdx.x] +
                 kept.exponent(score_of(survey_.parts[part].best)) >=
             score_of(leader) - kNoisySlack;
    });
    return Max{}(leader, block_reduce(kept.own_draw(cells), Max{}));
  }

  // Whether the higher scores weigh less than top_p. The histograms tell, unless the cut lies in
  // the same bins as `score`. The block votes, as its lanes may round a sum differently.
  GPU_INLINE bool in_nucleus(float score) const {
    const Distribution of_part{scores_.row, score_of(part_.best)};
    const float part_mass = part_.score_mass * scores_.mass(of_part.best);
    float least = 0, most = 0;
    if (score < of_part.best) {
      const int bin = of_part.mass_bin(score);
      const int* through = survey_.mass_through[lane_id()];
      least = bin > 0 ? through[bin - 1] * (part_mass / kHistogramMass) : 0;
      most = through[bin] * (part_mass / kHistogramMass);
    }
    const float total = warp_reduce(part_mass, Sum{});
    const float wanted = scores_.row.top_p * total;
    if (__syncthreads_and(warp_reduce(most, Sum{}) < wanted - kMassSlack * total)) return true;
    if (__syncthreads_and(warp_reduce(least, Sum{}) > wanted + kMassSlack * total)) return false;
    const Distribution higher{scores_.row, scores_.best, next_above(score)};
    const float mass = higher.total_mass(logits_.reaching(survey_.best_scores, higher.cut));
    return __syncthreads_and(mass < wanted) != 0;
  }

  const Logits& logits_;
  const Survey& survey_;
  const Part& part_;
  const Candidate best_;
  const Distribution scores_;
};

}  // namespace tessera::gpu
