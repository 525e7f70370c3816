#include "kernels/sampling/cpu/filters.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "kernels/sampling/filters.h"

namespace tessera::cpu {
namespace {

class HostScores {
 public:
  HostScores(std::span<const float> all, float* scratch)
      : own_(scratch, std::ranges::copy_if(all, scratch, [](float s) { return s > kDropped; }).out),
        weighted_(reinterpret_cast<Weighted*>(scratch + all.size())),
        best_(max(std::identity())) {}

  float best() const { return best_; }

  float deviation() const {
    const auto count = static_cast<double>(own_.size());
    const double mean = std::accumulate(own_.begin(), own_.end(), 0.0) / count;
    double squares = 0;
    for (const float score : own_) squares += (score - mean) * (score - mean);
    return static_cast<float>(std::sqrt(squares / count));
  }

  float narrow(int k, float low) {
    if (std::cmp_less(k, own_.size())) {
      auto* top = reinterpret_cast<float*>(weighted_);
      std::partial_sort_copy(own_.begin(), own_.end(), top, top + k, std::greater());
      low = std::max(low, top[k - 1]);
    }
    own_ = {own_.begin(), std::ranges::remove_if(own_, [&](float s) { return s < low; }).begin()};
    return low;
  }

  template <class Value>
  float max(Value value) const {
    float most = -INFINITY;
    for (const float score : own_) most = std::max(most, value(score));
    return most;
  }

  template <class Terms>
  auto sum(Terms terms) const {
    decltype(terms(0)) rounded{};
    std::array<double, rounded.size()> sums{};
    for (const float score : own_)
      std::ranges::transform(sums, terms(score), sums.begin(), std::plus());
    std::ranges::copy(sums, rounded.begin());
    return rounded;
  }

  template <class Weigh>
  float cut(float wanted, Weigh weigh, KeyRange /*likely*/) {
    Weighted* end = weighted_;
    for (const float score : own_)
      if (const Weighted item = weigh(score); item.weight > 0) *end++ = item;
    std::ranges::sort(weighted_, end, std::greater(), &Weighted::key);
    double mass = 0;
    for (const Weighted& item : std::span(weighted_, end)) {
      mass += item.weight;
      if (mass >= wanted) return item.key;
    }
    return -INFINITY;
  }

 private:
  std::span<float> own_;
  Weighted* weighted_;
  float best_;
};

void penalise_repetition(std::span<float> scores, std::span<const float> logits,
                         const SampleRow& row) {
  const Dry dry(row);
  int after = -1;
  for (int back = 0; after < 0 && back < std::min(dry.window(), kBreakerReach); ++back)
    after = dry.after_breaker(back);
  const int longest = after < 0 ? kMaxDryMatch : std::min(after, kMaxDryMatch);
  for (int distance = 1; distance < dry.window(); ++distance)
    dry.penalise(distance, longest, logits.data(), static_cast<int>(logits.size()),
                 [&](Token token, float score) { scores[token] = std::min(scores[token], score); });
}

}  // namespace

void filter_scores(std::span<float> scores, std::span<const float> logits, const SampleRow& row,
                   float* scratch) {
  if (row.history != nullptr) penalise_repetition(scores, logits, row);
  if (!drops_tokens(row)) return;
  for (float& score : scores) score = std::min(score, FLT_MAX);
  HostScores own(scores, scratch);
  if (own.best() == -INFINITY) return;
  const Kept kept = apply_filters(own, row, static_cast<int>(scores.size()));
  for (float& score : scores) score = kept.has(score) ? score : -INFINITY;
}

}  // namespace tessera::cpu
