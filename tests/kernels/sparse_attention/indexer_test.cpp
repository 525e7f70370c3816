// The indexer's choice of rows, against scores in float64.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "kernels/quant/half.h"
#include "kernels/sparse_attention/compressor_ops.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

constexpr HeadShape kShape{.heads = 1, .kv_heads = 1, .size = kLatentHeadSize, .window = 16};
constexpr int kRatio = 4;
constexpr int kPageRows = page_rows(kRatio);
constexpr int kOwnPages = 601;  // A longer sequence repeats its pages, and so has many ties.

// With small integers every score is exact, so just one choice is right.
enum class Values : uint8_t { kIntegers, kReals, kNoWeights };

struct Options {
  int heads = 16;
  int top = 16;
  Values values = Values::kIntegers;
  int judged = 1;  // The oracle scores one token in this many.
};

std::string kernel_for(const Promise& promise, Phase phase) {
  if (promise.set == "scalar" || promise.set == "simd") return "index/" + promise.set;
  if (phase == Phase::kDecode) return "index/mma-split";
  return promise.set == "hopper" ? "index/wgmma" : "index/mma";
}

class Choice {
 public:
  // The steps have equally many rows and spans. In decode, one-token spans are replayed.
  Choice(Options options, std::vector<std::vector<Chunk>> steps)
      : options_(options), steps_(std::move(steps)), random_(options.heads + options.top) {
    std::vector<int> lengths(steps_.front().size());
    for (const auto& step : steps_)
      for (size_t i = 0; i < step.size(); ++i) lengths[i] = std::max(lengths[i], step[i].end());
    for (const Chunk& chunk : steps_.front()) rows_ += chunk.tokens;
    limits_ = {rows_, static_cast<int>(lengths.size()), std::ranges::max(lengths), rows_};
    fill_cache(lengths);
    queries_.resize(static_cast<size_t>(rows_) * query_cols());
    std::ranges::generate(queries_, [&] { return draw(); });
    weights_.resize(static_cast<size_t>(rows_) * (options.heads + 1));
    if (options.values != Values::kNoWeights)
      std::ranges::generate(weights_, [&] { return draw(); });
    for (const auto& step : steps_) predict(step);
  }

  void check(Where where = Where::kEverywhere) const {
    for_each_target(
        fmt::format("top {} of {} heads, {} rows to {}", options_.top, options_.heads, rows_,
                    limits_.context),
        [&](Target& target) {
          for (const Phase phase : kPhases) {
            target.set_phase(phase);
            run(target);
          }
        },
        where);
  }

 private:
  struct Answer {
    int seen = 0;
    std::vector<double> scores;  // Empty if it is not judged.
    std::vector<int32_t> rows;
  };

  int query_cols() const { return kLatentHeadSize + options_.heads * kIndexHeadSize; }

  float draw() {
    return options_.values == Values::kReals ? f16_to_float(float_to_f16(random_.normal()))
                                             : static_cast<float>(random_.below(5) - 2);
  }

  void fill_cache(const std::vector<int>& lengths) {
    const int each = std::min(pages_for(limits_.context), kOwnPages);
    const std::vector<int32_t> order = random_.permutation(limits_.spans * each + 1);
    keys_.assign(order.size() * kPageRows * kIndexHeadSize, float_to_f16(NAN));
    for (size_t span = 0; span < lengths.size(); ++span) {
      std::vector<int32_t>& pages = tables_.emplace_back(pages_for(lengths[span]));
      for (size_t i = 0; i < pages.size(); ++i) pages[i] = order[span * each + i % each];
      for (int row = 0; row < std::min(lengths[span] / kRatio, each * kPageRows); ++row)
        std::generate_n(&keys_[place(span, row) * kIndexHeadSize], kIndexHeadSize,
                        [&] { return float_to_f16(draw()); });
    }
  }

  size_t place(size_t span, int row) const {
    return static_cast<size_t>(tables_[span][row / kPageRows]) * kPageRows + row % kPageRows;
  }

  double score(size_t token, size_t place) const {
    double key[kIndexHeadSize];
    std::transform(&keys_[place * kIndexHeadSize], &keys_[place * kIndexHeadSize] + kIndexHeadSize,
                   key, f16_to_float);
    const float* query = &queries_[token * query_cols() + kLatentHeadSize];
    double sum = 0;
    for (int head = 0; head < options_.heads; ++head, query += kIndexHeadSize)
      sum += weights_[token * (options_.heads + 1) + 1 + head] *
             std::max(std::transform_reduce(key, key + kIndexHeadSize, query, 0.0), 0.0);
    return sum;
  }

  void predict(const std::vector<Chunk>& step) {
    std::vector<Answer>& answers = answers_.emplace_back();
    std::vector<size_t> spans;
    for (size_t span = 0; span < step.size(); ++span)
      for (int position = step[span].position; position < step[span].end(); ++position) {
        answers.push_back({.seen = (position + 1) / kRatio});
        spans.push_back(span);
      }
    parallel_for(rows_, [&](int token) {
      if (token % options_.judged != 0 && token != rows_ - 1) return;
      auto& [seen, scores, rows] = answers[token];
      for (int row = 0; row < seen; ++row) {
        const int repeats = row - kOwnPages * kPageRows;
        scores.push_back(repeats >= 0 ? scores[repeats] : score(token, place(spans[token], row)));
        rows.push_back(row);
      }
      std::ranges::sort(rows, {},
                        [&](int row) { return std::pair(-answers[token].scores[row], row); });
      rows.resize(std::min(seen, options_.top));
      std::ranges::sort(rows);
    });
  }

  void run(Target& target) const {
    Device& device = target.device();
    device.reserve(rows_);  // Drops the graphs of other runs.
    const auto batch = device.create_batch(kShape, limits_);
    std::vector<float> still(static_cast<size_t>(rows_) * kRopeColumns);
    for (size_t i = 0; i < still.size(); i += 2) still[i] = 1;
    const Array<float> cos_sin(target, still);
    const TestTensor x(target, queries_, query_cols());
    const TestTensor weights(target, weights_, options_.heads + 1);
    const TestActivations unused(target, rows_, kLatentHeadSize);
    const TestActivations queries(target, rows_, options_.heads * kIndexHeadSize);
    const Array<uint16_t> keys(target, keys_);
    const Array<int32_t> rows(target, static_cast<size_t>(rows_) * options_.top);
    const Array<int32_t> counts(target, rows_);
    const auto ops = [&] {
      device.run(
          RopeQueriesOp{{cos_sin.data(), columns(x, 0, kLatentHeadSize), 1, unused,
                         columns(x, kLatentHeadSize, options_.heads * kIndexHeadSize), queries}});
      device.run(SelectRowsOp{
          {queries, columns(weights, 1, options_.heads), {keys.data()}, kRatio, options_.top},
          *batch,
          rows.data(),
          counts.data()});
    };

    const bool replayed = target.phase() == Phase::kDecode && rows_ == limits_.spans;
    for (size_t step = 0; step < steps_.size(); ++step) {
      std::vector<BatchSpan> spans;
      for (const Chunk& chunk : steps_[step])
        spans.push_back(
            {chunk.position, chunk.tokens, tables_[spans.size()], tables_[spans.size()]});
      batch->assign(spans);
      replayed ? device.replay(0, ops) : ops();
      const std::vector<int32_t> chosen = rows.read();
      const std::vector<int32_t> counted = counts.read();
      for (size_t token = 0; token < counted.size(); ++token) {
        const char* fault = judge(answers_[step][token], counted[token],
                                  std::span(chosen).subspan(token * options_.top));
        if (fault != nullptr)
          target.expect(false, fmt::format("step {}, token {}: {}", step, token, fault));
      }
    }
    std::set<std::string> kernels;
    if (limits_.context / kRatio > options_.top)
      kernels.insert(kernel_for(target.promise(), target.phase()));
    target.expect_kernels("index", kernels);
  }

  const char* judge(const Answer& answer, int count, std::span<const int32_t> rows) const {
    if (count != std::min(answer.seen, options_.top)) return "the count is wrong";
    if (count == 0) return nullptr;
    rows = rows.first(count);
    if (std::ranges::adjacent_find(rows, std::greater_equal{}) != rows.end())
      return "the rows do not rise";
    if (rows.front() < 0 || rows.back() >= answer.seen) return "a row is not visible";
    if (answer.scores.empty() || std::ranges::equal(rows, answer.rows)) return nullptr;
    if (options_.values != Values::kReals) return "the rows are not the best";
    // Scores are about 100, so f32 may swap those within 1e-3 of the cut.
    const auto score_of = [&](int row) { return answer.scores[row]; };
    const double cut = score_of(std::ranges::min(answer.rows, {}, score_of));
    std::vector<int32_t> swapped;
    std::ranges::set_symmetric_difference(rows, answer.rows, std::back_inserter(swapped));
    const auto near = [&](int row) { return std::abs(score_of(row) - cut) < 1e-3; };
    return std::ranges::all_of(swapped, near) ? nullptr : "the rows are not nearly the best";
  }

  Options options_;
  std::vector<std::vector<Chunk>> steps_;
  Random random_;
  int rows_ = 0;
  BatchLimits limits_;
  std::vector<std::vector<int32_t>> tables_;
  std::vector<uint16_t> keys_;
  std::vector<float> queries_, weights_;
  std::vector<std::vector<Answer>> answers_;
};

// One step.
void check(Options options, const std::vector<Chunk>& chunks, Where where = Where::kEverywhere) {
  Choice(options, {chunks}).check(where);
}

TEST_CASE("indexer: each kernel once" * doctest::test_suite("quick")) {
  check({}, {{60, 15}, {1100, 3}});
  check({}, {{300, 1}});
}

TEST_CASE("indexer: ragged chunks of the tiny model" * doctest::test_suite("indexer")) {
  check({}, {{0, 67}});  // Nothing to score.
  for (const int tokens : {127, 256, 512}) check({}, {{0, tokens}, {777, 1}, {2, 1}, {1021, 7}});
  check({.values = Values::kReals}, {{61, 130}, {1500, 2}});
}

TEST_CASE("indexer: any number of heads" * doctest::test_suite("indexer")) {
  for (const int heads : {1, 4, 17, 48, 64}) {
    check({.heads = heads, .top = 7}, {{250, 9}, {27, 6}});
    check({.heads = heads, .top = 7}, {{250, 1}, {27, 1}});
  }
}

TEST_CASE("indexer: the published shape" * doctest::test_suite("indexer")) {
  for (const Values values : {Values::kIntegers, Values::kReals}) {
    check({64, 512, values}, {{2046, 12}, {4093, 5}});
    check({64, 512, values}, {{33'000, 1}});
  }
}

TEST_CASE("indexer: the lowest rows win ties" * doctest::test_suite("indexer")) {
  check({.values = Values::kNoWeights}, {{60, 20}, {40'000, 2}});
  check({.heads = 1, .top = 9000}, {{70'000, 2}});  // Half of the scores are zero.
}

TEST_CASE("indexer: deep tokens, whose keys are shortlisted" * doctest::test_suite("indexer")) {
  for (const Values values : {Values::kIntegers, Values::kReals, Values::kNoWeights})
    check({2, 512, values}, {{65'533, 4}, {131'071, 1}, {300'001, 1}});
}

TEST_CASE("indexer: one graph serves every context length" * doctest::test_suite("indexer")) {
  Choice(
      {},
      {{{2, 1}, {66, 1}, {0, 1}}, {{67, 1}, {255, 1}, {1, 1}}, {{90'000, 1}, {259, 1}, {5000, 1}}})
      .check();
}

TEST_CASE("indexer: more scores than the scratch holds" * doctest::test_suite("indexer")) {
  if (!has_gpu()) return;
  check({.heads = 4, .top = 512, .judged = 5}, {{100, 30}, {(1 << 20) - 41, 41}, {9000, 3}},
        Where::kGpus);
  check({.heads = 64, .top = 512, .judged = 97}, {{30'000, 1100}}, Where::kGpus);
  std::vector<Chunk> decode_chunks(35, {3000, 1});
  decode_chunks[33].position = (1 << 20) - 1;
  check({.heads = 4, .top = 512}, decode_chunks, Where::kGpus);
}

}  // namespace
}  // namespace tessera::test
