// Sampling and logprobs on the CPU, a row to a thread.
#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "kernels/device/cpu/cpu_device.h"
#include "kernels/sampling/cpu/filters.h"
#include "kernels/sampling/filters.h"

namespace tessera::cpu {
namespace {

constexpr float kMaxGumbelNoise = 23;  // -log(2^-33), rounded up.

// The lowest score that top_p keeps of `kept`, which it reorders.
float nucleus_cut(std::span<float> kept, float best, const SampleRow& row) {
  const auto weight = [&](float score) { return std::exp((score - best) / row.temperature); };
  double total = 0;
  for (const float score : kept) total += weight(score);
  // Tokens below this weigh less than 1 - top_p together, so they need no sorting.
  const double slight = (1 - row.top_p) * total / static_cast<double>(kept.size());
  const float floor =
      std::min(best, best + row.temperature * static_cast<float>(std::log(slight / 2)));
  const auto end = std::partition(kept.begin(), kept.end(), [&](float s) { return s >= floor; });
  std::sort(kept.begin(), end, std::greater());
  double mass = 0;
  for (const float score : std::span(kept.begin(), end)) {
    mass += weight(score);
    if (mass >= row.top_p * total) return score;
  }
  return floor;
}

// The lowest score that top_k, top_p and min_p keep.
float lowest_kept(std::span<const float> scores, float best, const SampleRow& row, float* scratch) {
  float cut = -INFINITY;
  if (row.top_k > 0 && std::cmp_less(row.top_k, scores.size())) {
    std::partial_sort_copy(scores.begin(), scores.end(), scratch, scratch + row.top_k,
                           std::greater());
    cut = scratch[row.top_k - 1];
  }
  if (row.top_p < 1) {
    float* end = std::ranges::copy_if(scores, scratch, [&](float s) { return s >= cut; }).out;
    cut = std::max(cut, nucleus_cut({scratch, end}, best, row));
  }
  if (row.min_p > 0) cut = std::max(cut, best + row.temperature * std::log(row.min_p));
  return std::min(cut, best);
}

Token draw(std::span<const float> scores, const SampleRow& row, float* scratch) {
  const auto vocab = static_cast<Token>(scores.size());
  Token winner = 0;
  float best = -INFINITY;
  for (Token token = 0; token < vocab; ++token) {
    if (scores[token] > best) {
      best = scores[token];
      winner = token;
    }
  }
  if (row.temperature <= 0 || !std::isfinite(best)) return winner;

  const float cut = lowest_kept(scores, best, row, scratch);
  float record = gumbel_noise(row.seed, row.draw, winner);
  for (Token token = 0; token < vocab; ++token) {
    if (scores[token] < cut) continue;
    // Relative to the best, so that a tiny temperature cannot overflow.
    const float scaled = (scores[token] - best) / row.temperature;
    if (scaled + kMaxGumbelNoise < record) continue;
    const float noisy = scaled + gumbel_noise(row.seed, row.draw, token);
    if (noisy > record) {
      record = noisy;
      winner = token;
    }
  }
  return winner;
}

Token choose(std::span<const float> logits, const SampleRow& row, float* scratch) {
  const std::span scores(scratch, logits.size());
  scratch += scores.size();
  for (Token token = 0; std::cmp_less(token, scores.size()); ++token)
    scores[token] = adjusted_score(row, token, logits[token]);
  if (!has_filters(row)) return draw(scores, row, scratch);
  filter_scores(scores, logits, row, scratch);
  return draw(scores, after_filters(row), scratch);
}

// An insertion sort of the highest logits: few tokens get past its first comparison.
std::span<TokenLogprob> likeliest(std::span<const float> logits, std::span<TokenLogprob> top) {
  size_t size = 0;
  for (Token token = 0; std::cmp_less(token, logits.size()) && !top.empty(); ++token) {
    if (size == top.size() && logits[token] <= top.back().logprob) continue;
    size = std::min(size + 1, top.size());
    size_t place = size - 1;
    for (; place > 0 && top[place - 1].logprob < logits[token]; --place)
      top[place] = top[place - 1];
    top[place] = {token, logits[token]};
  }
  return top.first(size);
}

void add_logprobs(const KernelSet& kernels, std::span<const float> logits, int alternatives,
                  SampleResult& result) {
  const float peak = std::ranges::max(logits);
  const auto log_total = static_cast<float>(std::log(kernels.sum_exp(logits, peak)));
  result.logprob = logits[result.token] - peak - log_total;
  const std::span top = std::span(result.top).first(std::min(alternatives, kMaxTopLogprobs));
  for (TokenLogprob& entry : likeliest(logits, top))
    entry.logprob = entry.logprob - peak - log_total;
}

// `scratch` holds four floats for each logit.
SampleResult sample_row(const KernelSet& kernels, std::span<const float> logits,
                        const SampleRow& row, float* scratch) {
  SampleResult result;
  result.finite = std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); });
  if (result.finite) {
    result.token = row.forced >= 0 ? row.forced : choose(logits, row, scratch);
    if (row.logprobs >= 0) add_logprobs(kernels, logits, row.logprobs, result);
  }
  record_sample(row, result.token, result.finite);
  return result;
}

}  // namespace

template <>
void execute(CpuDevice& device, const SampleOp& op) {
  const Tensor logits = op.logits;
  device.scratch().reserve(device.context().pool.threads(), size_t{4} * logits.cols);
  device.for_rows(logits, [&](int row, int thread) {
    op.results[row] = sample_row(device.kernels(), {row_of(logits, row), row_of(logits, row + 1)},
                                 resolved(op.rows[row]), device.scratch().of(thread));
  });
}

template <>
void execute(CpuDevice& /*device*/, const VerifyOp& op) {
  for (int row = 0; row < op.count; ++row) verify_drafts(op, row);
}

}  // namespace tessera::cpu
