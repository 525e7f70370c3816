#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/moe/ops.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

constexpr int kVocab = 50;

struct Rules {
  int count, top_k;
  ExpertScore score = ExpertScore::kSoftmax;
  bool renormalise = true;
  float scale = 1;
  bool bias = false, expert_scales = false, table = false, logit_bias = false;
};

// The router is an identity matrix and the inputs are exact in f16, so they are the logits. There
// are few distinct ones, and so many ties.
class Choices {
 public:
  Choices(const Rules& rules, int rows) : rules_(rules), rows_(rows), random_(rules.count + rows) {
    logits_.resize(static_cast<size_t>(rows) * width());
    for (float& logit : logits_) logit = static_cast<float>(random_.below(64) - 32) / 8;
    if (rows > 1) std::fill_n(logits_.end() - width(), width(), 0.5F);
    for (int e = 0; e < rules.count; ++e) {
      if (rules.bias) bias_.push_back(static_cast<float>(random_.below(3) - 1) / 4);
      if (rules.logit_bias) logit_bias_.push_back(static_cast<float>(random_.below(16)) / 8);
      if (rules.expert_scales) expert_scales_.push_back(random_.between(0.5F, 2));
    }
    for (int i = 0; rules.table && i < kVocab * rules.top_k; ++i)
      table_.push_back(random_.below(rules.count));
    for (int row = 0; row < rows; ++row) {
      chosen_.push_back(random_.below(kVocab));
      tokens_.push_back(row % 2 == 0 ? ~random_.below(rows) : random_.below(kVocab));
    }
  }

  void poison() {
    for (size_t row = 0; row < static_cast<size_t>(rows_); ++row)
      logits_[row * width()] = row % 2 == 0 ? NAN : INFINITY;
  }

  std::pair<std::vector<int32_t>, std::vector<float>> run(Target& target) const {
    Device& device = target.device();
    std::vector<float> identity(static_cast<size_t>(width()) * width());
    for (size_t i = 0; i < identity.size(); i += width() + 1) identity[i] = 1;
    const auto* bytes = reinterpret_cast<const uint8_t*>(identity.data());
    const auto matrix =
        device.load_matrix(std::array{HostMatrix{TensorType::F32, rules_.count, width(), bytes}});
    const HostMatrix any{TensorType::F32, 8, 8, bytes};
    device.load_experts(std::vector(rules_.count, HostExpert{any, any, any}), rules_.top_k, {});
    device.reserve(rows_);

    const TestTensor x(target, logits_, width());
    const TestActivations workspace(target, rows_, width());
    const Array<float> bias(target, bias_);
    const Array<float> logit_bias(target, logit_bias_);
    const Array<float> expert_scales(target, expert_scales_);
    const Array<int32_t> table(target, table_);
    const Array<Token> tokens(target, tokens_);
    const Array<Token> chosen(target, chosen_);
    const Array<int32_t> experts(target, static_cast<size_t>(rows_) * rules_.top_k);
    const Array<float> weights(target, static_cast<size_t>(rows_) * rules_.top_k);
    device.run(ToActivationsOp{x, workspace});
    device.run(MoeRouteOp{
        {.workspace = workspace},
        {matrix.get(), rules_.score, rules_.renormalise, rules_.scale, bias.data(),
         expert_scales.data(), table.data(), tokens.data(), chosen.data(), logit_bias.data()},
        {experts.data(), weights.data(), rows_, rules_.top_k}});
    return {experts.read(), weights.read()};
  }

  void check() const {
    std::vector<int32_t> experts;
    std::vector<Expected> weights;
    for (int row = 0; row < rows_; ++row) solve(row, experts, weights);
    for_each_target(fmt::format("{} of {}, {} rows", rules_.top_k, rules_.count, rows_),
                    [&](Target& target) {
                      const auto got = run(target);
                      target.expect(got.first == experts, "other experts were chosen");
                      target.expect_close("weights", got.second, rules_.top_k, weights, kF32);
                    });
  }

 private:
  int width() const { return (rules_.count + 7) / 8 * 8; }

  void solve(size_t row, std::vector<int32_t>& experts, std::vector<Expected>& weights) const {
    const bool softmax = rules_.score == ExpertScore::kSoftmax;
    std::vector<double> scores(rules_.count);
    for (size_t e = 0; e < scores.size(); ++e) {
      const double power =
          std::exp(double{logits_[row * width() + e]} + (rules_.logit_bias ? logit_bias_[e] : 0));
      scores[e] = softmax                                 ? power
                  : rules_.score == ExpertScore::kSigmoid ? power / (1 + power)
                                                          : std::sqrt(std::log1p(power));
    }
    const double all = softmax ? std::reduce(scores.begin(), scores.end()) : 1;
    for (double& score : scores) score /= all;

    std::vector<int32_t> order(scores.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(
        order, {}, [&](int e) { return std::pair(-scores[e] - (rules_.bias ? bias_[e] : 0), e); });
    order.resize(rules_.top_k);
    const size_t token = tokens_[row] < 0 ? chosen_[~tokens_[row]] : tokens_[row];
    if (rules_.table) std::copy_n(&table_[token * order.size()], order.size(), order.begin());

    double total = 0;
    for (const int e : order) total += scores[e];
    for (const int e : order) {
      const double weight = rules_.scale * (rules_.expert_scales ? expert_scales_[e] : 1) *
                            scores[e] / (rules_.renormalise ? total : 1);
      weights.push_back({experts.size(), weight, {1e-5 * weight}});
      experts.push_back(e);
    }
  }

  Rules rules_;
  int rows_;
  Random random_;
  std::vector<float> logits_, bias_, logit_bias_, expert_scales_;
  std::vector<int32_t> table_;
  std::vector<Token> tokens_, chosen_;
};

TEST_CASE("softmax routing takes the best, the lowest on a tie" * doctest::test_suite("experts")) {
  for (const Rules& rules : {Rules{128, 8}, Rules{512, 10}, Rules{5, 5}, Rules{40, 32},
                             Rules{.count = 60, .top_k = 4, .renormalise = false},
                             Rules{.count = 32, .top_k = 4, .logit_bias = true},
                             Rules{.count = 16, .top_k = 4, .bias = true},
                             Rules{.count = 128, .top_k = 8, .expert_scales = true}})
    for (const int rows : {1, 37}) Choices(rules, rows).check();
}

TEST_CASE("a bias or a table chooses, and only scores weigh" * doctest::test_suite("experts")) {
  constexpr ExpertScore kScore = ExpertScore::kSqrtSoftplus;
  for (const Rules& rules : {Rules{256, 6, kScore, true, 1.5F, true},
                             Rules{160, 8, ExpertScore::kSigmoid, true, 2.5F, true},
                             Rules{128, 8, ExpertScore::kSigmoid, false, 1, true},
                             Rules{.count = 256, .top_k = 6, .score = kScore, .table = true},
                             Rules{.count = 4, .top_k = 3, .score = kScore, .table = true}})
    for (const int rows : {1, 37}) Choices(rules, rows).check();
}

TEST_CASE("logits that are not finite give valid experts" * doctest::test_suite("experts")) {
  for (const ExpertScore score :
       {ExpertScore::kSoftmax, ExpertScore::kSqrtSoftplus, ExpertScore::kSigmoid}) {
    Choices choices({20, 4, score}, 4);
    choices.poison();
    for_each_target("NaN and infinity", [&](Target& target) {
      for (const int32_t expert : choices.run(target).first)
        target.expect(expert >= 0 && expert < 20, fmt::format("expert {} was chosen", expert));
    });
  }
}

}  // namespace
}  // namespace tessera::test
