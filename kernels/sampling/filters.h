// The filters that most rows go without: top_n_sigma, typical_p and XTC. They drop tokens from a
// row's scores, from which the usual sampler then draws.
//
// Each device brings its own `Scores`, which has a row's scores above kDropped:
//   best(), deviation()           of all of them
//   narrow(k, low)                their k-th, if above `low`; later calls may skip those below it
//   max(f)                        of f(score)
//   sum(f)                        of f(score), a std::array of terms from 0 to 1
//   cut(wanted, f, likely)        the highest key at or above which the Weighted f(score) reach
//                                 `wanted` together, or -infinity. All weigh at most 1. The range
//                                 in which their keys are `likely` to lie affects only its speed.
#pragma once

#include <array>
#include <numbers>

#include "kernels/sampling/dry.h"

namespace tessera {

struct Weighted {
  float key;
  float weight;
};

struct KeyRange {
  float low, high;
};

// The scores that stay.
struct Kept {
  float low = kDropped;
  float high = INFINITY;
  float centre = 0;
  float radius = INFINITY;

  TESSERA_HOST_DEVICE float distance(float score) const { return fabsf(score - centre); }
  TESSERA_HOST_DEVICE bool has(float score) const {
    return score >= low && score <= high && distance(score) <= radius;
  }
  // Relative to that of `best`.
  TESSERA_HOST_DEVICE float mass(float score, float best, float temperature = 1) const {
    return has(score) ? exp2f((score - best) * (std::numbers::log2e_v<float> / temperature)) : 0;
  }
};

// XTC's dice, like the noise, depend only on the seed and the position.
TESSERA_HOST_DEVICE inline bool xtc_applies(const SampleRow& row) {
  return row.xtc_threshold <= 0.5F && uniform_noise(row.seed, row.draw, -1) < row.xtc_probability;
}

TESSERA_HOST_DEVICE inline bool drops_tokens(const SampleRow& row) {
  return row.top_n_sigma > 0 || row.typical_p < 1 || xtc_applies(row);
}

TESSERA_HOST_DEVICE inline bool has_filters(const SampleRow& row) {
  return row.forced < 0 && (row.history != nullptr || row.top_n_sigma > 0 || row.typical_p < 1 ||
                            row.xtc_probability > 0);
}

// What is left to do on the filtered scores of a resolved row.
TESSERA_HOST_DEVICE inline SampleRow after_filters(const SampleRow& row) {
  SampleRow rest;
  rest.temperature = row.temperature;
  rest.top_k = row.top_k;
  rest.seed = row.seed;
  rest.draw = row.draw;
  if (xtc_applies(row)) return rest;
  rest.top_p = row.top_p;
  rest.min_p = row.min_p;
  return rest;
}

template <class Scores>
TESSERA_HOST_DEVICE float total_mass(Scores& scores, const Kept& kept, float best,
                                     float temperature = 1) {
  return scores.sum(
      [&](float score) { return std::array<float, 1>{kept.mass(score, best, temperature)}; })[0];
}

// A token's surprise is as far from the entropy as its score is from the expected score.
template <class Scores>
TESSERA_HOST_DEVICE void keep_typical(Scores& scores, float share, Kept& kept) {
  const float best = scores.best();
  const auto moments = scores.sum([&](float score) {
    const float mass = kept.mass(score, best), depth = mass > 0 ? best - score : 0;
    return std::array<float, 3>{mass, mass * depth, mass * depth * depth};
  });
  const float total = moments[0], depth = moments[1] / total;
  const float variance = fmaxf(moments[2] / total - depth * depth, 0);
  kept.centre = best - depth;
  // Chebyshev's inequality, with room for rounding, spares the search most of the vocabulary.
  kept.radius = sqrtf((variance + 0.01F) / (1 - share)) + fabsf(best) * 0x1p-22F;
  const float cut =
      scores.cut(share,
                 [&](float score) {
                   return Weighted{-kept.distance(score), kept.mass(score, best) * (1 / total)};
                 },
                 {-kept.radius, 0});
  kept.radius = fminf(kept.radius, -cut);
}

// XTC comes after top_p and min_p, so it applies them too.
template <class Scores>
TESSERA_HOST_DEVICE void exclude_top_choices(Scores& scores, const SampleRow& row, int vocab,
                                             Kept& kept) {
  const float best = row.typical_p < 1
                         ? scores.max([&](float s) { return kept.has(s) ? s : -INFINITY; })
                         : scores.best();
  const float temperature = row.temperature > 0 ? row.temperature : 1;
  if (row.top_p < 1) {
    const float total = total_mass(scores, kept, best, temperature);
    // Tokens below this weigh less than 1 - top_p together.
    const float slight = (1 - row.top_p) / (2 * static_cast<float>(vocab));
    const float cut = scores.cut(row.top_p,
                                 [&](float score) {
                                   const float weight = kept.mass(score, best, temperature) / total;
                                   return Weighted{score, weight >= slight ? weight : 0};
                                 },
                                 {best + temperature * logf(slight), best});
    kept.low = fmaxf(kept.low, cut);
  }
  if (row.min_p > 0) kept.low = fmaxf(kept.low, best + temperature * logf(row.min_p));
  const float bar = best + logf(row.xtc_threshold * total_mass(scores, kept, best));
  kept.high = -scores.max([&](float s) { return s >= bar && kept.has(s) ? -s : -INFINITY; });
}

// For a resolved row that drops_tokens(), and has a score above kDropped.
template <class Scores>
TESSERA_HOST_DEVICE Kept apply_filters(Scores& scores, const SampleRow& row, int vocab) {
  Kept kept;
  if (row.top_n_sigma > 0)
    kept.low = fmaxf(kept.low, scores.best() - row.top_n_sigma * scores.deviation());
  const bool xtc = xtc_applies(row);
  if (row.typical_p >= 1 && !xtc) return kept;
  if (row.top_k > 0 && row.top_k < vocab) kept.low = scores.narrow(row.top_k, kept.low);
  if (row.typical_p < 1) keep_typical(scores, row.typical_p, kept);
  if (xtc) exclude_top_choices(scores, row, vocab, kept);
  return kept;
}

}  // namespace tessera
