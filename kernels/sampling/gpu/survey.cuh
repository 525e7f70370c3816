// What the blocks that survey a row of logits leave for the block that chooses its token.
#pragma once

#include "kernels/sampling/gpu/sample_logits.cuh"
#include "kernels/sampling/scores.h"

namespace tessera::gpu {

// gumbel_noise() spans less than this, so a token that far behind the best cannot win.
inline constexpr float kHopeless = -26;
inline constexpr float kNoisySlack = 1e-3F;  // Exceeds the rounding errors of a noisy score.

// A part's histogram runs down from its best score. The last bin takes all that remains.
inline constexpr int kMassBins = 512;
inline constexpr float kBinsPerNat = 32;
inline constexpr float kHistogramMass = 0x1p30F;

// Masses and noisy scores are relative to the part's own best. Only what a row needs is filled in.
struct Part {
  Candidate likeliest;  // By its logit.
  Candidate best;       // By its score.
  Candidate drawn;      // Before top_p.
  float logit_mass, score_mass;
  bool finite;
};

struct Survey {
  Part parts[kMaxParts];
  CellValues best_scores, best_logits;
  CellValues draw_bounds;                  // No noisy score in the cell is higher.
  int mass_through[kMaxParts][kMassBins];  // Of this bin and those before, out of kHistogramMass.
};

GPU_INLINE bool draws(const SampleRow& row) { return row.forced < 0 && row.temperature != 0; }
GPU_INLINE bool has_top_k(const SampleRow& row, int vocab) {
  return row.top_k > 0 && row.top_k < vocab;
}

// A row's scores at its temperature, relative to `best`, of which those below `cut` are out.
struct Distribution {
  const SampleRow& row;
  float best;
  float cut = best + kHopeless * row.temperature;

  GPU_INLINE float exponent(float score) const { return (score - best) / row.temperature; }
  GPU_INLINE float mass(float score) const { return score >= cut ? __expf(exponent(score)) : 0; }
  GPU_INLINE float noisy(Token token, float score) const {
    return exponent(score) + gumbel_noise(row.seed, row.draw, token);
  }

  GPU_INLINE void raise_cut(float score) { cut = fmaxf(cut, score); }
  GPU_INLINE void apply_min_p() {
    if (row.min_p > 0) raise_cut(fminf(best, best + row.temperature * logf(row.min_p)));
  }

  GPU_INLINE int mass_bin(float score) const {
    return static_cast<int>(fminf(fmaxf(-exponent(score) * kBinsPerNat, 0), kMassBins - 1));
  }

  GPU_INLINE float total_mass(const Logits& logits) const {
    float total = 0;
    logits.each(
        [&](Token token, float logit) { total += mass(adjusted_score(row, token, logit)); });
    return block_reduce(total, Sum{});
  }

  // The winner among this thread's tokens.
  GPU_INLINE Candidate own_draw(const Logits& logits) const {
    return logits.own_best([&](Token token, float logit) {
      const float score = adjusted_score(row, token, logit);
      return score < cut ? -INFINITY : noisy(token, score);
    });
  }
};

}  // namespace tessera::gpu
