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

// A SampleRow with its arrays on the host.
struct Row {
  SampleRow settings;
  std::vector<float> logits, bias;
  std::vector<int32_t> counts, last_seen;
  std::vector<uint32_t> allowed;
};

std::vector<double> scores_of(const Row& row) {
  std::vector<double> scores(row.logits.begin(), row.logits.end());
  for (size_t t = 0; t < scores.size(); ++t) {
    if (!row.bias.empty()) scores[t] += row.bias[t];
    if (!row.allowed.empty() && (row.allowed[t / 32] & 1U << t % 32) == 0) scores[t] = -HUGE_VAL;
    const int window_start = std::max<int>(0, row.settings.draw - row.settings.repeat_last_n);
    if (!row.last_seen.empty() && row.last_seen[t] - 1 >= window_start)
      scores[t] *= scores[t] > 0 ? 1.0 / row.settings.repeat_penalty : row.settings.repeat_penalty;
    if (row.counts.empty() || row.counts[t] == 0) continue;
    scores[t] -=
        row.settings.presence_penalty + row.counts[t] * double{row.settings.frequency_penalty};
  }
  return scores;
}

// The least score that stays, with the thresholds eased by `slack`.
double cut_of(std::span<const double> descending, const SampleRow& s, double slack) {
  const auto weight = [&](double score) {
    return std::exp((score - descending[0]) / s.temperature);
  };
  size_t kept = descending.size();
  for (; s.top_k > 0 && std::cmp_greater(kept, s.top_k) &&
         descending[kept - 1] < descending[s.top_k - 1];)
    --kept;
  double total = 0;
  for (size_t i = 0; i < kept; ++i) total += weight(descending[i]);
  size_t last = 0;
  for (double mass = 1; last + 1 < kept; mass += weight(descending[++last])) {
    if (s.top_p < 1 && mass >= (s.top_p + slack) * total) break;
    if (weight(descending[last + 1]) < s.min_p * (1 - slack)) break;
  }
  return descending[last];
}

struct Answer {
  explicit Answer(const Row& row) {
    finite = std::ranges::all_of(row.logits, [](float logit) { return std::isfinite(logit); });
    if (!finite) return;
    const double peak = std::ranges::max(row.logits);
    for (const float logit : row.logits) log_total += std::exp(logit - peak);
    log_total = peak + std::log(log_total);
    top.resize(row.logits.size());
    std::iota(top.begin(), top.end(), 0);
    const int count = std::max(row.settings.logprobs, 0);
    std::ranges::partial_sort(top, top.begin() + count, {},
                              [&](Token t) { return std::pair(-row.logits[t], t); });
    top.resize(count);
    winners = row.settings.forced >= 0 ? std::vector{row.settings.forced}
                                       : draw(scores_of(row), row.settings);
  }

  // Nearly always one token: others only if f32 cannot tell them from it, or from a cut.
  static std::vector<Token> draw(const std::vector<double>& scores, const SampleRow& s) {
    if (s.temperature == 0 || std::isinf(std::ranges::max(scores)))
      return {static_cast<Token>(std::ranges::max_element(scores) - scores.begin())};
    std::vector<double> descending = scores;
    std::ranges::sort(descending, std::greater());
    const double strict = cut_of(descending, s, -1e-4);
    const double lenient = cut_of(descending, s, 1e-4);
    const auto noisy = [&](Token t) {
      return (scores[t] - descending[0]) / s.temperature + gumbel_noise(s.seed, s.draw, t);
    };
    double record = -HUGE_VAL;
    for (Token t = 0; t < std::ssize(scores); ++t)
      if (scores[t] >= strict) record = std::max(record, noisy(t));
    std::vector<Token> tokens;
    for (Token t = 0; t < std::ssize(scores); ++t)
      if (scores[t] >= lenient && noisy(t) >= record - 1e-4) tokens.push_back(t);
    return tokens;
  }

  bool finite;
  double log_total = 0;
  std::vector<Token> winners = {0};
  std::vector<Token> top;
};

std::string complaint_about(const Row& row, const Answer& answer, const SampleResult& got) {
  if (got.finite != answer.finite) return fmt::format("finite is {}", got.finite);
  if (std::ranges::count(answer.winners, got.token) == 0)
    return fmt::format("chose {}, not {}", got.token, answer.winners[0]);
  if (!answer.finite || row.settings.logprobs < 0) return "";
  std::vector<std::pair<Token, TokenLogprob>> reported = {{got.token, {got.token, got.logprob}}};
  for (size_t i = 0; i < answer.top.size(); ++i) reported.emplace_back(answer.top[i], got.top[i]);
  for (const auto& [token, entry] : reported) {
    const double logprob = row.logits[token] - answer.log_total;
    const double tolerance = 2e-5 + 0x1p-22 * (std::abs(logprob) + std::abs(answer.log_total));
    if (entry.token != token || !(std::abs(entry.logprob - logprob) <= tolerance))
      return fmt::format("reported {} at {}, not {} at {:.7}", entry.token, entry.logprob, token,
                         logprob);
  }
  return "";
}

std::string describe(const Row& row) {
  const SampleRow& s = row.settings;
  return fmt::format(
      "temperature {}, top_k {}, top_p {}, min_p {}, penalties {}, bias {}, mask {}, draw {}",
      s.temperature, s.top_k, s.top_p, s.min_p, !row.counts.empty(), !row.bias.empty(),
      !row.allowed.empty(), s.draw);
}

// All rows go into one call.
void check(const std::vector<Row>& rows) {
  const int vocab = static_cast<int>(rows[0].logits.size());
  std::vector<std::unique_ptr<Answer>> answers(rows.size());
  parallel_for(static_cast<int>(rows.size()),
               [&](int r) { answers[r] = std::make_unique<Answer>(rows[r]); });
  std::vector<float> all_logits;
  std::vector<float> all_bias;
  std::vector<int32_t> all_counts;
  std::vector<int32_t> all_seen;
  std::vector<uint32_t> all_masks;
  for (const Row& row : rows) {
    all_masks.insert(all_masks.end(), row.allowed.begin(), row.allowed.end());
    all_logits.insert(all_logits.end(), row.logits.begin(), row.logits.end());
    all_bias.insert(all_bias.end(), row.bias.begin(), row.bias.end());
    all_counts.insert(all_counts.end(), row.counts.begin(), row.counts.end());
    all_seen.insert(all_seen.end(), row.last_seen.begin(), row.last_seen.end());
  }
  for_each_target(fmt::format("{} rows of {}", rows.size(), vocab), [&](Target& target) {
    const TestTensor logits(target, all_logits, vocab);
    const Array bias(target, all_bias);
    const Array counts(target, all_counts);
    const Array seen(target, all_seen);
    const Array masks(target, all_masks);
    const Array<Token> chosen(target, rows.size());
    const Array<SampleResult> results(target, rows.size());
    std::vector<SampleRow> settings;
    const float* next_bias = bias.data();
    const uint32_t* next_mask = masks.data();
    int32_t* next_counts = counts.data();
    int32_t* next_seen = seen.data();
    for (const Row& row : rows) {
      SampleRow& s = settings.emplace_back(row.settings);
      if (!row.bias.empty()) s.bias = std::exchange(next_bias, next_bias + vocab);
      if (!row.counts.empty()) s.counts = std::exchange(next_counts, next_counts + vocab);
      if (!row.last_seen.empty()) s.last_seen = std::exchange(next_seen, next_seen + vocab);
      if (!row.allowed.empty())
        s.allowed = std::exchange(next_mask, next_mask + row.allowed.size());
      s.chosen = chosen.data() + settings.size() - 1;
    }
    const Array device_settings(target, settings);
    target.device().run(SampleOp{logits, device_settings.data(), results.data()});

    const std::vector<SampleResult> got = results.read();
    const std::vector<Token> fed_back = chosen.read();
    std::vector<int32_t> expected_counts = all_counts;
    std::vector<int32_t> expected_seen = all_seen;
    for (size_t r = 0; r < rows.size(); ++r) {
      const std::string complaint = complaint_about(rows[r], *answers[r], got[r]);
      target.expect(complaint.empty(),
                    fmt::format("row {} ({}) {}", r, describe(rows[r]), complaint));
      // A forced token is not fed back, so its place keeps the poison.
      target.expect(fed_back[r] == (settings[r].forced < 0 ? got[r].token : -1),
                    fmt::format("row {} fed back {}", r, fed_back[r]));
      const Token winner = std::clamp(got[r].token, 0, vocab - 1);
      if (settings[r].counts != nullptr)
        ++expected_counts.at(settings[r].counts - counts.data() + winner);
      if (settings[r].last_seen != nullptr)
        expected_seen.at(settings[r].last_seen - seen.data() + winner) = settings[r].draw + 1;
    }
    target.expect(seen.read() == expected_seen, "last_seen did not change for just the winners");
    target.expect(counts.read() == expected_counts, "the counts did not rise by just the winners");
  });
}

constexpr SamplingParams kFilters[] = {
    {},
    {.temperature = 1},
    {.temperature = 1e-4F},
    {.temperature = 2},
    {.temperature = 1, .top_k = 1},
    {.temperature = 2, .top_k = 3},
    {.temperature = 2, .top_k = 300},
    {.temperature = 1, .top_k = 1'000'000},
    {.temperature = 1, .top_p = 1e-6F},
    {.temperature = 0.7F, .top_p = 0.5F},
    {.temperature = 1.3F, .top_p = 0.95F},
    {.temperature = 1.5F, .min_p = 0.3F},
    {.temperature = 1, .min_p = 0.999F},
    {.temperature = 2, .top_k = 6, .top_p = 0.6F},
    {.temperature = 0.8F, .top_k = 40, .top_p = 0.95F, .min_p = 0.05F},
};

// Bans the likeliest token and a tenth of the others, and penalises a third.
void add_adjustments(Random& random, Row& row) {
  row.bias = random.normals(row.logits.size());
  for (float& bias : row.bias) {
    if (random.below(10) == 0) bias = -INFINITY;
    row.counts.push_back(random.below(3) == 0 ? 1 + random.below(4) : 0);
    row.last_seen.push_back(random.below(row.settings.draw + 1));
  }
  row.bias[std::ranges::max_element(row.logits) - row.logits.begin()] = -INFINITY;
  row.settings.repeat_penalty = random.between(0.8F, 1.3F);
  row.settings.repeat_last_n = 1 + random.below(2 * row.settings.draw);
  row.settings.presence_penalty = random.between(-1, 1);
  row.settings.frequency_penalty = random.between(-0.5F, 0.5F);
}

// Each filter in turn on plain logits, on adjusted ones and on ones full of ties.
std::vector<Row> mixed_rows(int vocab, int repeats) {
  Random random(vocab);
  std::vector<Row> rows;
  for (int repeat = 0; repeat < repeats; ++repeat)
    for (const SamplingParams& filter : kFilters) {
      Row& row = rows.emplace_back(Row{{filter}, random.normals(vocab, 2)});
      row.settings.seed = random.bits();
      row.settings.draw = repeat;
      row.settings.logprobs = std::array{-1, 0, 1, 5, kMaxTopLogprobs}[random.below(5)];
      const float offset = std::array{0.0F, -12.0F, 100.0F}[random.below(3)];
      for (float& logit : row.logits)
        logit = offset + (repeat % 3 == 2 ? std::round(logit) : logit);
      if (repeat % 3 == 1) add_adjustments(random, row);
    }
  return rows;
}

// With no bias or counts beside it, which would have the kernel adjust scores anyway.
std::vector<Row> rows_with_only_a_repeat_penalty(int vocab) {
  std::vector<Row> rows = mixed_rows(vocab, 1);
  for (Row& row : rows) {
    row.settings.draw = 100;
    row.settings.repeat_penalty = 3;
    row.settings.repeat_last_n = 64;
    // The likelier half is at the window's first position, and the rest just before it.
    const float middle = std::reduce(row.logits.begin(), row.logits.end()) / vocab;
    for (const float logit : row.logits) row.last_seen.push_back(logit > middle ? 37 : 36);
  }
  return rows;
}

// Allows about one token in `odds`, and the last, but never the likeliest.
void add_mask(Random& random, int odds, Row& row) {
  const auto best = std::ranges::max_element(row.logits) - row.logits.begin();
  const auto last = std::ssize(row.logits) - 1;
  row.allowed.assign(last / 32 + 1, 0);
  for (int t = 0; t <= last; ++t)
    if (t == last || (t != best && random.below(odds) == 0)) row.allowed[t / 32] |= 1U << t % 32;
  if (!row.bias.empty()) row.bias.back() = 0;
}

// A sequence with drafts. Row i is what it would sample without any, had it been given the first i.
struct Drafted {
  static constexpr int kPosition = 50;

  // Draft `wrong` is not the sample before it, and all the others are. Every row has the same
  // logits, so that only the penalties keep a draft from winning again.
  Drafted(Random& random, const SamplingParams& filter, int vocab, int drafts, int wrong) {
    Row row{{filter}, random.normals(vocab, 2)};
    row.settings.seed = random.bits();
    row.settings.draw = kPosition + 1;
    row.settings.logprobs = 2;
    add_adjustments(random, row);
    row.settings.repeat_penalty = 1.5F;
    row.settings.repeat_last_n = 2;
    rows.push_back(row);
    for (int i = 1; i <= drafts; ++i) {
      tokens.push_back((Answer(row).winners[0] + (i == wrong ? 1 : 0)) % vocab);
      ++row.counts[tokens.back()];
      row.last_seen[tokens.back()] = ++row.settings.draw;
      rows.push_back(row);
    }
  }

  std::vector<Row> rows;
  std::vector<Token> tokens = {0};  // The last token, and then the drafts.
};

// What a sequence keeps on a device.
struct SequenceState {
  SequenceState(Target& target, const Drafted& sequence)
      : bias(target, sequence.rows[0].bias),
        counts(target, sequence.rows[0].counts),
        seen(target, sequence.rows[0].last_seen),
        tokens(target, sequence.tokens),
        position(target, std::vector<int32_t>{Drafted::kPosition}),
        accepted(target, 1) {}

  SampleRow row(const Drafted& sequence, int drafts) const {
    SampleRow s = sequence.rows[drafts].settings;
    s.draw = 0;  // The device knows it.
    s.drafts = drafts;
    s.bias = bias.data();
    s.counts = counts.data();
    s.last_seen = seen.data();
    s.chosen = tokens.data();
    s.position = position.data();
    s.accepted = accepted.data();
    return s;
  }

  // It must be the sequence's first state, with `winners` recorded.
  void expect(Target& target, const Drafted& sequence,
              std::span<const SampleResult> winners) const {
    Row row = sequence.rows[0];
    std::vector<Token> expected = sequence.tokens;
    int last = Drafted::kPosition;
    for (const SampleResult& winner : winners) {
      expected[0] = winner.token;
      ++last;
      if (!winner.finite) continue;
      ++row.counts.at(winner.token);
      row.last_seen.at(winner.token) = last + 1;
    }
    const std::string after = fmt::format(" after {} winners", winners.size());
    target.expect(tokens.read() == expected, "wrong tokens" + after);
    target.expect(position.read()[0] == last, "wrong position" + after);
    // Without winners it keeps its poison, which is -1.
    target.expect(accepted.read()[0] == std::ssize(winners) - 1, "wrong accepted" + after);
    target.expect(counts.read() == row.counts, "wrong counts" + after);
    target.expect(seen.read() == row.last_seen, "wrong last_seen" + after);
  }

  Array<float> bias;
  Array<int32_t> counts, seen;
  Array<Token> tokens;
  Array<int32_t> position, accepted;
};

void check_drafts(const std::vector<Drafted>& sequences) {
  const int vocab = static_cast<int>(sequences[0].rows[0].logits.size());
  std::vector<float> all_logits;
  std::vector<Answer> answers;
  for (const Drafted& sequence : sequences)
    for (const Row& row : sequence.rows) {
      all_logits.insert(all_logits.end(), row.logits.begin(), row.logits.end());
      answers.emplace_back(row);
    }
  const int count = static_cast<int>(answers.size());
  for_each_target(fmt::format("{} drafted rows of {}", count, vocab), [&](Target& target) {
    std::deque<SequenceState> states;
    std::vector<SampleRow> settings;
    for (const Drafted& sequence : sequences) {
      const SequenceState& state = states.emplace_back(target, sequence);
      for (int i = 0; i < std::ssize(sequence.rows); ++i)
        settings.push_back(state.row(sequence, i));
    }
    const TestTensor logits(target, all_logits, vocab);
    const Array rows(target, settings);
    const Array<SampleResult> results(target, count);
    target.device().run(SampleOp{logits, rows.data(), results.data()});
    for (size_t i = 0; i < sequences.size(); ++i) states[i].expect(target, sequences[i], {});

    target.device().run(VerifyOp{rows.data(), results.data(), count});
    const std::vector<SampleResult> got = results.read();
    size_t r = 0;
    for (size_t i = 0; i < sequences.size(); ++i) {
      const auto& [own_rows, tokens] = sequences[i];
      const std::span own = std::span(got).subspan(r, own_rows.size());
      size_t accepted = 1;
      while (accepted < own.size() && own[accepted - 1].finite &&
             own[accepted - 1].token == tokens[accepted])
        ++accepted;
      for (size_t j = 0; j < own.size(); ++j, ++r) {
        const std::string complaint = complaint_about(own_rows[j], answers[r], own[j]);
        target.expect(complaint.empty(),
                      fmt::format("row {} ({}) {}", r, describe(own_rows[j]), complaint));
        target.expect(own[j].rejected == (j >= accepted),
                      fmt::format("row {}: rejected is {}", r, own[j].rejected));
      }
      states[i].expect(target, sequences[i], own.first(accepted));
    }
  });
}

TEST_CASE("sample: each kernel once" * doctest::test_suite("quick")) {
  std::vector<Row> rows = mixed_rows(2500, 2);
  Random random(1);
  add_mask(random, 3, rows[29]);
  check({rows[0], rows[1], rows[14], rows[10], rows[15], rows[29]});
  check_drafts({Drafted(random, kFilters[14], 2500, 2, 2)});
}

TEST_SUITE_BEGIN("sample");

TEST_CASE("sample: every setting") {
  check(mixed_rows(512, 60));
  check(mixed_rows(1031, 6));
  check(mixed_rows(151'936, 3));
}

TEST_CASE("sample: the repeat penalty ends exactly at the edge of its window") {
  check(rows_with_only_a_repeat_penalty(1031));
  check(rows_with_only_a_repeat_penalty(151'936));
}

TEST_CASE("sample: the likeliest tokens lie side by side, or a block's threads apart") {
  for (const int apart : {1, 1024}) {
    std::vector<Row> rows = mixed_rows(151'936, 1);
    for (Row& row : rows)
      for (size_t i = 0; i < 100; ++i) row.logits[7 + i * apart] += 12;
    check(rows);
  }
}

TEST_CASE("sample: only allowed tokens win, however few they are") {
  for (const int vocab : {1031, 151'936})
    for (const int odds : {2, 500, 1'000'000'000}) {
      Random random(odds);
      std::vector<Row> rows = mixed_rows(vocab, vocab < 10'000 ? 3 : 1);
      for (Row& row : rows) add_mask(random, odds, row);
      check(rows);
    }
}

TEST_CASE("sample: ties, bans, forced tokens and logits that are not finite") {
  for (const int vocab : {512, 151'936}) {
    Random random(vocab);
    std::vector<Row> rows;
    for (const SamplingParams& filter : {kFilters[0], kFilters[1], kFilters[14]}) {
      Row plain{{filter}, random.normals(vocab, 2)};
      plain.settings.logprobs = kMaxTopLogprobs;
      std::ranges::fill(rows.emplace_back(plain).logits, -3.0F);
      Row& zeros = rows.emplace_back(plain);  // -0 ties with 0.
      for (float& logit : zeros.logits) logit = logit > 2 ? 0.0F : logit > 0 ? -0.0F : logit;
      Row& one_allowed = rows.emplace_back(plain);
      one_allowed.bias.assign(vocab, -INFINITY);
      one_allowed.bias.back() = -100;
      Row& overflowing = rows.emplace_back(plain);
      overflowing.bias.assign(vocab, 0);
      overflowing.bias[vocab / 2] = INFINITY;
      rows.emplace_back(plain).settings.forced = vocab - 7;
      for (const float bad : {NAN, INFINITY, -INFINITY})
        rows.emplace_back(plain).logits[std::isnan(bad) ? vocab - 1 : random.below(vocab)] = bad;
    }
    check(rows);
  }
}

TEST_CASE("sample: flat logits, with cuts that keep thousands of tokens") {
  for (const int vocab : {20'000, 262'144}) {
    Random random(vocab);
    std::vector<Row> rows;
    for (const float spread : {1e-3F, 1.0F})
      for (const SamplingParams& filter : {
               SamplingParams{.temperature = 1, .top_p = 0.95F},
               SamplingParams{.temperature = 1, .top_p = 0.3F},
               SamplingParams{.temperature = 1, .top_p = 0.01F},
               SamplingParams{.temperature = 1, .top_p = 0.5F, .min_p = 0.1F},
               SamplingParams{.temperature = 1, .top_k = 96, .top_p = 0.9F},
               SamplingParams{.temperature = 1, .top_k = 1000, .top_p = 0.9F},
               SamplingParams{.temperature = 1, .top_k = 17'000, .top_p = 0.5F},
           })
        rows.emplace_back(Row{{filter}, random.normals(vocab, spread)}).settings.seed =
            random.bits();
    check(rows);
  }
}

TEST_CASE("sample: drafts count as the sequence's tokens, and stand up to the first wrong one") {
  for (const int vocab : {512, 20'000}) {
    Random random(vocab);
    std::vector<Drafted> sequences;
    for (const SamplingParams& filter : {kFilters[0], kFilters[1], kFilters[9], kFilters[14]}) {
      sequences.emplace_back(random, filter, vocab, 0, 0);
      for (const int wrong : {0, 1, 2, 4}) sequences.emplace_back(random, filter, vocab, 4, wrong);
    }
    // A row that is not finite gives token 0, which must not pass for a draft.
    Drafted& broken = sequences.emplace_back(random, kFilters[0], vocab, 2, 0);
    for (Row& row : std::span(broken.rows).subspan(1)) row.logits[3] = NAN;
    broken.tokens[2] = 0;
    check_drafts(sequences);
  }
}

TEST_CASE("sample: a row that proposes appends its winner to the drafts, and records nothing") {
  constexpr int kVocab = 512, kDrafts = 4;
  Random random(kVocab);
  for (const SamplingParams& filter : {kFilters[0], kFilters[9]}) {
    const Drafted sequence(random, filter, kVocab, kDrafts, 0);
    for_each_target("proposals", [&](Target& target) {
      const SequenceState state(target, sequence);
      std::vector<Token> tokens(1 + kDrafts, -1);
      tokens[0] = sequence.tokens[0];
      state.tokens.write(tokens);
      for (int i = 0; i < kDrafts; ++i) {
        SampleRow settings = state.row(sequence, i);
        settings.proposes = true;
        const TestTensor logits(target, sequence.rows[i].logits, kVocab);
        const Array rows(target, std::vector{settings});
        const Array<SampleResult> results(target, 1);
        target.device().run(SampleOp{logits, rows.data(), results.data()});
        tokens[i + 1] = sequence.tokens[i + 1];
        target.expect(state.tokens.read() == tokens, fmt::format("wrong tokens after draft {}", i));
      }
      state.expect(target, sequence, {});
    });
  }
}

TEST_CASE("sample: draws follow the distribution") {
  constexpr int kVocab = 512;
  constexpr int kDraws = 4096;
  constexpr int kKept = 12;
  const std::vector<float> row = Random(3).normals(kVocab, 2);
  std::vector<float> descending = row;
  std::ranges::sort(descending, std::greater());
  const auto weight = [&](float logit) {
    return logit < descending[kKept - 1] ? 0 : std::exp(logit / 0.8);
  };
  double total = 0;
  for (const float logit : row) total += weight(logit);
  std::vector<float> all_logits;
  std::vector<SampleRow> settings;
  for (uint32_t i = 0; i < kDraws; ++i) {
    all_logits.insert(all_logits.end(), row.begin(), row.end());
    settings.push_back({{.temperature = 0.8F, .top_k = kKept, .seed = i % 64}, i / 64});
  }
  for_each_target("4,096 draws", [&](Target& target) {
    const TestTensor logits(target, all_logits, kVocab);
    const Array rows(target, settings);
    const Array<SampleResult> results(target, kDraws);
    target.device().run(SampleOp{logits, rows.data(), results.data()});
    std::vector<int> drawn(kVocab);
    for (const SampleResult& result : results.read()) ++drawn.at(result.token);
    double chi_square = 0;
    for (int token = 0; token < kVocab; ++token) {
      const double expected = kDraws * weight(row[token]) / total;
      chi_square += std::pow(drawn[token] - expected, 2) / (expected + 1e-9);
    }
    // With 11 degrees of freedom, one seed in 10,000 exceeds this.
    target.expect(chi_square < 37.4, fmt::format("chi-square is {:.1f}", chi_square));
  });
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::test
