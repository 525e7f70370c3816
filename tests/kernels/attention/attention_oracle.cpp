#include "tests/kernels/attention/attention_oracle.h"

#include <algorithm>
#include <cmath>

namespace tessera::test {
namespace {

struct Weight {
  double value;
  double roundings;
};

// A key's weight is off by the roundings of its score's terms, of itself and of the result.
// A GPU rounds each term of a Q8_0 key, and each Q8_0 value, once more.
std::vector<Weight> softmax(const Query& query) {
  std::vector<Weight> weights;
  double peak = query.sink;
  for (const SeenKey& seen : query.keys) {
    double sum = 0;
    double squares = 0;
    for (size_t i = 0; i < query.q.size(); ++i) {
      const double term = query.scale * query.q[i] * seen.key[i];
      sum += term;
      squares += term * term;
    }
    peak = std::max(peak, sum);
    weights.push_back({sum, (is_quantised(query.types.values) ? 3 : 2) +
                                (is_quantised(query.types.keys) ? 3 : 1) * std::sqrt(squares)});
  }
  double total = std::exp(query.sink - peak);
  for (Weight& weight : weights) total += weight.value = std::exp(weight.value - peak);
  for (Weight& weight : weights) weight.value /= total;
  return weights;
}

void undo_rope(const float* cos_sin, std::span<double> means, std::span<double> errors) {
  for (size_t i = 0; i < means.size(); i += 2) {
    const double angle = -std::atan2(double{cos_sin[i + 1]}, double{cos_sin[i]});
    const double a = means[i];
    const double b = means[i + 1];
    means[i] = a * std::cos(angle) - b * std::sin(angle);
    means[i + 1] = a * std::sin(angle) + b * std::cos(angle);
    errors[i] = errors[i + 1] = std::hypot(errors[i], errors[i + 1]);
  }
}

}  // namespace

void solve_attention(const Query& query, size_t first, std::span<Expected> out) {
  const std::vector<Weight> weights = softmax(query);
  std::vector<double> means(out.size());
  std::vector<double> errors(out.size());
  double total_error = 0;
  for (size_t key = 0; key < weights.size(); ++key) {
    const float* v = query.keys[key].value;
    const double weight = weights[key].value;
    const double error = weight * weights[key].roundings;
    total_error += error;
    for (size_t i = 0; i < out.size(); ++i) {
      means[i] += weight * v[i];
      errors[i] += error * std::abs(v[i]);
    }
  }
  for (size_t i = 0; i < out.size(); ++i) errors[i] += total_error * std::abs(means[i]);
  if (query.cos_sin != nullptr)
    undo_rope(query.cos_sin, std::span(means).last(kRopeColumns),
              std::span(errors).last(kRopeColumns));
  const double f32 = 0x1p-24 * (32 + std::sqrt(weights.size()));
  for (size_t i = 0; i < out.size(); ++i)
    out[i] = {first + i, means[i], {f32 * errors[i] + 0x1p-20, 0x1p-11 * errors[i] + 0x1p-18}};
}

}  // namespace tessera::test
