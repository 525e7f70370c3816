// DRY, top_n_sigma, typical_p and XTC, against their definitions in float64.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>
#include <utility>

#include "kernels/sampling/scores.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

using Tokens = std::vector<Token>;

struct Case {
  SamplingParams params;
  std::vector<float> logits, bias;
  Tokens sequence;
  std::vector<Tokens> breakers;  // Sorted by their first token, and then by length.
  int drafts = -1;               // Of the sequence's last tokens.
};

// The tokens after the breaker that starts last, and of those the longest.
int unbroken_length(const Case& c, std::span<const Token> window) {
  for (size_t start = window.size(); start-- > 0;) {
    const std::span rest = window.subspan(start);
    size_t longest = 0;
    for (const Tokens& breaker : c.breakers)
      if (breaker.size() <= rest.size() && std::ranges::equal(breaker, rest.first(breaker.size())))
        longest = std::max(longest, breaker.size());
    if (longest > 0) return static_cast<int>(rest.size() - longest);
  }
  return static_cast<int>(window.size());
}

void subtract_dry(const Case& c, std::vector<double>& scores) {
  const DryParams& dry = c.params.dry;
  const auto window = std::span(c.sequence).last(std::min<size_t>(c.sequence.size(), dry.last_n));
  const int most = std::min(unbroken_length(c, window), kMaxDryMatch);
  std::vector<int> longest(scores.size(), -1);
  for (int next = 1; next < std::ssize(window); ++next) {
    int n = 0;
    while (n < std::min(most, next) && window[next - 1 - n] == window[window.size() - 1 - n]) ++n;
    longest[window[next]] = std::max(longest[window[next]], n);
  }
  for (Token t = 0; t < std::ssize(scores); ++t)
    if (longest[t] >= dry.allowed_length && std::ranges::count(c.breakers, Tokens{t}) == 0)
      scores[t] -= dry.multiplier * std::pow(double{dry.base}, longest[t] - dry.allowed_length);
}

// A chain of samplers over a list of tokens, likeliest first. `slack` moves every threshold.
class Chain {
 public:
  Chain(const Case& c, double slack) : scores_(c.logits.begin(), c.logits.end()) {
    const SamplingParams& p = c.params;
    for (size_t t = 0; t < c.bias.size(); ++t) scores_[t] += c.bias[t];
    if (p.dry.multiplier > 0) subtract_dry(c, scores_);
    for (Token t = 0; t < std::ssize(scores_); ++t)
      if (scores_[t] > -HUGE_VAL) left_.push_back(t);
    std::ranges::sort(left_, {}, [&](Token t) { return std::pair(-scores_[t], t); });

    const auto draw = static_cast<uint32_t>(c.sequence.size());
    const double temperature = p.temperature > 0 ? p.temperature : 1;
    if (p.top_n_sigma > 0) drop_below(best() - (p.top_n_sigma + slack) * deviation());
    if (p.top_k > 0 && p.top_k < std::ssize(left_)) drop_below(scores_[left_[p.top_k - 1]]);
    if (p.typical_p < 1) typical(p.typical_p + slack);
    if (p.top_p < 1) drop_below(scores_[last_within(left_, softmax(temperature), p.top_p + slack)]);
    if (p.min_p > 0) drop_below(best() + temperature * std::log(p.min_p * (1 + slack)));
    if (p.xtc_threshold <= 0.5 && uniform_noise(p.seed, draw, -1) < p.xtc_probability)
      xtc(p.xtc_threshold * (1 + slack));
    winner = std::ranges::max(left_, {}, [&](Token t) {
      return p.temperature > 0 ? scores_[t] / p.temperature + gumbel_noise(p.seed, draw, t)
                               : scores_[t];
    });
  }

  Token winner = 0;

 private:
  double best() const { return scores_[left_.front()]; }

  void drop_below(double cut) {
    std::erase_if(left_, [&](Token t) { return scores_[t] < cut; });
  }

  double deviation() const {
    const auto count = static_cast<double>(left_.size());
    double mean = 0, variance = 0;
    for (const Token t : left_) mean += scores_[t] / count;
    for (const Token t : left_) variance += std::pow(scores_[t] - mean, 2) / count;
    return std::sqrt(variance);
  }

  std::vector<double> softmax(double temperature) const {
    std::vector<double> p(scores_.size());
    for (const Token t : left_) p[t] = std::exp((scores_[t] - best()) / temperature);
    const double total = std::reduce(p.begin(), p.end());
    for (double& share : p) share /= total;
    return p;
  }

  static Token last_within(const Tokens& order, const std::vector<double>& p, double share) {
    double mass = 0;
    for (const Token t : order)
      if (mass += p[t]; mass >= share) return t;
    return order.back();
  }

  void typical(double share) {
    const std::vector<double> p = softmax(1);
    double entropy = 0;
    for (const Token t : left_) entropy -= p[t] > 0 ? p[t] * std::log(p[t]) : 0;
    std::vector<double> distance(p.size());
    for (const Token t : left_) distance[t] = std::abs(-std::log(p[t]) - entropy);
    Tokens order = left_;
    std::ranges::sort(order, {}, [&](Token t) { return distance[t]; });
    const double furthest = distance[last_within(order, p, share)];
    std::erase_if(left_, [&](Token t) { return distance[t] > furthest; });
  }

  void xtc(double threshold) {
    const std::vector<double> p = softmax(1);
    double least = 1;
    for (const Token t : left_) least = p[t] >= threshold ? std::min(least, p[t]) : least;
    std::erase_if(left_, [&](Token t) { return p[t] > least; });
  }

  std::vector<double> scores_;
  Tokens left_;
};

// A case's arrays on a device.
struct State {
  static Tokens ring_of(std::span<const Token> tokens) {
    Tokens ring(kMaxDryTokens, -1);
    for (size_t i = 0; i < tokens.size(); ++i) ring[i % kMaxDryTokens] = tokens[i];
    return ring;
  }
  static std::span<const Token> settled(const Case& c) {
    return std::span(c.sequence).first(c.sequence.size() - std::max(c.drafts, 0));
  }

  State(Target& target, const Case& c)
      : history(target, ring_of(settled(c))),
        chosen(target, Tokens(c.sequence.end() - std::max(c.drafts, 0) - 1, c.sequence.end())),
        position(target, Tokens{static_cast<int>(settled(c).size()) - 1}),
        bias(target, c.bias),
        heads(target, 1 + c.breakers.size()),
        tails(target, kMaxBreakerTail * (1 + c.breakers.size())),
        row{c.params} {
    std::vector<DryBreaker> all_heads;
    Tokens all_tails;
    for (const Tokens& breaker : c.breakers) {
      all_heads.push_back({breaker[0], static_cast<uint16_t>(all_tails.size()),
                           static_cast<uint16_t>(breaker.size() - 1)});
      all_tails.insert(all_tails.end(), breaker.begin() + 1, breaker.end());
    }
    all_heads.resize(1 + c.breakers.size());
    all_tails.resize(kMaxBreakerTail * all_heads.size());
    heads.write(all_heads);
    tails.write(all_tails);
    row.draw = c.drafts < 0 ? c.sequence.size() : 0;
    row.drafts = c.drafts;
    row.chosen = chosen.data();
    row.position = position.data();
    if (!c.bias.empty()) row.bias = bias.data();
    if (c.params.dry.multiplier > 0) row.history = history.data();
    row.breakers = heads.data();
    row.breaker_tails = tails.data();
    row.breaker_count = static_cast<int>(c.breakers.size());
  }

  Array<Token> history, chosen, position;
  Array<float> bias;
  Array<DryBreaker> heads;
  Array<Token> tails;
  SampleRow row;
};

double logprob_of(const Case& c, Token token) {
  double total = 0;
  for (const float logit : c.logits) total += std::exp(double{logit} - c.logits[token]);
  return -std::log(total);
}

// All cases go into one call. Returns how many the filters changed.
int check(const std::vector<Case>& cases) {
  const int count = static_cast<int>(cases.size());
  const int vocab = static_cast<int>(cases[0].logits.size());
  std::vector<Tokens> winners(count);
  std::vector<int> changed(count);
  parallel_for(count, [&](int i) {
    for (const double slack : {0.0, -1e-5, 1e-5})
      winners[i].push_back(Chain(cases[i], slack).winner);
    Case plain = cases[i];
    plain.params.top_n_sigma = plain.params.xtc_probability = plain.params.dry.multiplier = 0;
    plain.params.typical_p = 1;
    changed[i] = Chain(plain, 0).winner != winners[i][0] ? 1 : 0;
  });
  std::vector<float> all_logits;
  for (const Case& c : cases) all_logits.insert(all_logits.end(), c.logits.begin(), c.logits.end());
  for_each_target(fmt::format("{} filtered rows of {}", count, vocab), [&](Target& target) {
    std::deque<State> states;
    std::vector<SampleRow> settings(count);
    for (int i = 0; i < count; ++i) settings[i] = states.emplace_back(target, cases[i]).row;
    const TestTensor logits(target, all_logits, vocab);
    const Array rows(target, settings);
    const Array<SampleResult> results(target, count);
    target.device().run(SampleOp{logits, rows.data(), results.data(), true});
    const std::vector<SampleResult> got = results.read();
    for (int i = 0; i < count; ++i) {
      const Case& c = cases[i];
      const Token token = std::clamp(got[i].token, 0, vocab - 1);
      target.expect(got[i].finite && std::ranges::count(winners[i], got[i].token) > 0,
                    fmt::format("row {} chose {}, not {}", i, got[i].token, winners[i][0]));
      target.expect(c.params.logprobs < 0 || std::abs(got[i].logprob - logprob_of(c, token)) < 1e-4,
                    fmt::format("row {} does not report the model's own logprob", i));
      Tokens recorded(State::settled(c).begin(), State::settled(c).end());
      if (c.drafts < 0) recorded.push_back(token);
      target.expect(states[i].chosen.read()[0] == recorded.back() &&
                        (settings[i].history == nullptr ||
                         states[i].history.read() == State::ring_of(recorded)),
                    fmt::format("row {} recorded the wrong tokens", i));
    }
  });
  return std::reduce(changed.begin(), changed.end());
}

constexpr SamplingParams kSettings[] = {
    {.temperature = 2, .top_n_sigma = 1},
    {.temperature = 1, .top_k = 40, .typical_p = 0.5F},
    {.temperature = 1, .min_p = 0.02F, .xtc_probability = 1, .xtc_threshold = 0.02F},
    {.temperature = 1, .top_p = 0.9F},
    {.temperature = 2, .top_k = 40, .top_p = 0.9F, .top_n_sigma = 0.5F},
    {.temperature = 1, .typical_p = 0.2F},
    {.temperature = 1.5F, .top_k = 3000, .top_p = 0.7F, .typical_p = 0.9F},
    {.typical_p = 0.3F},
    {.top_k = 10, .top_p = 0.8F, .xtc_probability = 1},
    {.temperature = 0.7F, .top_p = 0.6F, .xtc_probability = 0.5F, .xtc_threshold = 0.01F},
    {.temperature = 1, .top_k = 5, .xtc_probability = 1, .xtc_threshold = 0},
    {.temperature = 1, .top_k = 2, .xtc_probability = 1, .xtc_threshold = 0.6F},
    {.temperature = 0.8F,
     .top_k = 900,
     .top_p = 0.95F,
     .min_p = 0.05F,
     .top_n_sigma = 2,
     .typical_p = 0.8F,
     .xtc_probability = 1,
     .xtc_threshold = 0.03F},
};

// On plain logits, on ones with bans, and on ones full of ties.
std::vector<Case> filtered_cases(int vocab, int repeats) {
  Random random(vocab);
  std::vector<Case> cases;
  for (int repeat = 0; repeat < repeats; ++repeat)
    for (const SamplingParams& params : kSettings) {
      Case& c = cases.emplace_back(Case{params, random.normals(vocab, 2), {}, Tokens(1 + repeat)});
      c.params.seed = random.bits();
      c.params.logprobs = random.below(2) - 1;
      const float offset = std::array{0.0F, -12.0F, 30.0F}[random.below(3)];
      for (float& logit : c.logits) logit = offset + (repeat % 3 == 2 ? std::round(logit) : logit);
      if (repeat % 3 != 1) continue;
      c.bias.resize(vocab);
      for (float& bias : c.bias) bias = random.below(3) == 0 ? -INFINITY : 0;
    }
  return cases;
}

// Over a few likely tokens, so that there are repetitions, and their penalties decide.
Case dry_case(Random& random, int vocab, int length) {
  constexpr int kAlphabet = 5;
  const auto letter = [&] { return random.below(kAlphabet) * (vocab / kAlphabet); };
  Case c{{.temperature = random.below(2) == 0 ? 0 : 0.3F, .seed = random.bits()},
         random.normals(vocab, 0.5F)};
  for (int i = 0; i < kAlphabet; ++i) c.logits[size_t{1} * i * (vocab / kAlphabet)] += 6;
  for (int i = 0; i < length; ++i) c.sequence.push_back(letter());
  const int repeated = random.below(std::min(length / 2, 12) + 1);
  std::copy_n(c.sequence.begin() + random.below(length - 2 * repeated + 1), repeated,
              c.sequence.end() - repeated);
  c.params.dry = {random.between(0.3F, 1.5F), random.between(1, 2), random.below(4),
                  std::array{7, 64, kMaxDryTokens}[random.below(3)]};
  for (int i = random.below(4); i > 0; --i)
    std::ranges::generate(c.breakers.emplace_back(1 + random.below(3)), letter);
  std::ranges::sort(c.breakers, {},
                    [](const Tokens& own) { return std::pair(own[0], own.size()); });
  c.drafts = random.below(std::min(length + 1, 5)) - 1;
  return c;
}

TEST_CASE("filters: each kernel once" * doctest::test_suite("quick")) {
  std::vector<Case> cases = filtered_cases(2500, 1);
  cases.resize(4);
  Random random(1);
  cases.push_back(dry_case(random, 2500, 30));
  check(cases);
}

TEST_SUITE_BEGIN("sample");

TEST_CASE("filters: top_n_sigma, typical_p and XTC, alone and together") {
  CHECK(check(filtered_cases(517, 30)) > 150);
  CHECK(check(filtered_cases(151'936, 3)) > 10);
}

TEST_CASE("filters: DRY, with breakers and drafts") {
  Random random(7);
  std::vector<Case> cases;
  for (int length = 1; length <= 400; ++length) cases.push_back(dry_case(random, 517, length));
  CHECK(check(cases) > 60);
}

TEST_CASE("filters: DRY on a sequence that is longer than its history, or repeats for ever") {
  Random random(8);
  std::vector<Case> cases;
  for (const int length : {kMaxDryTokens - 1, kMaxDryTokens, kMaxDryTokens + 1, 150'000}) {
    cases.push_back(dry_case(random, 20'000, length));
    cases.back().params.dry.last_n = kMaxDryTokens;
  }
  for (const float base : {1.001F, 1.75F}) {
    Case& looping = cases.emplace_back(dry_case(random, 20'000, 2000));
    looping.breakers.clear();
    looping.params.dry = {1, base, 2, kMaxDryTokens};
    const auto best = std::ranges::max_element(looping.logits) - looping.logits.begin();
    std::ranges::fill(looping.sequence, static_cast<Token>(best));
  }
  // A penalty that overflows still leaves the only token that is allowed.
  Case& cornered = cases.emplace_back(Case(cases.back()));
  cornered.bias.assign(20'000, -INFINITY);
  cornered.bias[cornered.sequence[0]] = 0;
  CHECK(check(cases) > 0);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::test
