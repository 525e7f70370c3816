// The ops of DFlash, EAGLE and heads with several streams, against float64.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/speculative/ops.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;

constexpr float kEps = 1e-3F;

// `width` values of x from `first` on. Without weights there is no norm.
Doubles normed(const Floats& x, int first, int width, const float* weights) {
  Doubles row(&x[first], &x[first] + width);
  const double mean = std::inner_product(row.begin(), row.end(), row.begin(), 0.0) / width;
  for (int i = 0; weights != nullptr && i < width; ++i)
    row[i] *= weights[i] / std::sqrt(mean + kEps);
  return row;
}

void append(std::vector<Expected>& expected, const Doubles& values) {
  for (const double value : values)
    expected.push_back({expected.size(), value, {1e-5 * std::abs(value)}});
}

// A batch of decoded spans, each on its own page and state slot.
std::unique_ptr<Batch> assigned(Target& target, HeadShape shape, std::vector<BatchSpan> spans) {
  static const std::vector<int32_t> pages = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  for (int slot = 0; BatchSpan & span : spans) {
    span.pages = span.window_pages = std::span(pages).subspan(size_t{4} * slot, 4);
    span.state = slot++;
  }
  target.set_phase(Phase::kDecode);
  auto batch = target.device().create_batch(shape, {64, 3, 4 * kPageTokens, 64});
  batch->assign(spans);
  return batch;
}

TEST_SUITE_BEGIN("speculative");

TEST_CASE("speculative: columns are copied with or without a norm") {
  constexpr int kRows = 3, kWidth = 1300;
  Random random(1);
  const Floats x = random.activations(kRows, 3 * kWidth), weights = random.normals(kWidth);
  std::vector<Expected> expected;
  for (int first = 0; first < std::ssize(x); first += 3 * kWidth) {
    append(expected, normed(x, first + 2 * kWidth, kWidth, nullptr));
    append(expected, normed(x, first + kWidth, kWidth, weights.data()));
    append(expected, normed(x, first + 2 * kWidth, kWidth, nullptr));
  }
  for_each_target("three parts", [&](Target& target) {
    const TestTensor all(target, x, 3 * kWidth);
    const Array norm(target, weights);
    target.device().run(CopyColumnsOp{columns(all, 2 * kWidth, kWidth), {}, all});
    target.device().run(
        CopyColumnsOp{columns(all, kWidth, kWidth), {norm.data(), kEps}, all, kWidth});
    target.expect_close("columns", all.read(), 3 * kWidth, expected, kF32);
  });
}

TEST_CASE("speculative: an MTP head reads each stream of a row that was kept alone") {
  constexpr int kWidth = 96, kAll = kStreams * kWidth;
  Random random(2);
  const Floats kept = random.activations(1, kAll), x = random.activations(2, kAll);
  const Floats embeddings = random.activations(2, kWidth), weights = random.normals(kAll);
  std::vector<Expected> expected;
  for (int row = 0; row < 2; ++row) {
    for (int first = 0; first < kAll; first += kWidth) {
      append(expected, normed(embeddings, row * kWidth, kWidth, nullptr));
      append(expected, normed(row == 0 ? kept : x, first, kWidth, &weights[first]));
    }
  }
  for (const int shift : {0, -1}) {
    for_each_target(fmt::format("shift {}", shift), [&](Target& target) {
      const Array<uint8_t> states(target, kept_hidden_bytes(kAll));
      const StateLayer state{states.data(), kept_hidden_bytes(kAll)};
      const Array rows(target, std::vector{4});
      const Array norm(target, weights);
      const TestTensor before(target, kept, kAll), hidden(target, x, kAll);
      const TestTensor embedding(target, embeddings, kWidth), out(target, 2 * kStreams, 2 * kWidth);
      const auto first = assigned(target, {1, 1, 64}, {{30, 6}});
      target.device().run(KeepHiddenOp{before, {}, *first, state, rows.data(), shift});
      const auto second = assigned(target, {1, 1, 64}, {{35 + shift, 2}});
      target.device().run(
          MtpInputOp{embedding, {}, hidden, {}, {norm.data(), kEps}, *second, state, out});
      target.expect_close("inputs", out.read(), 2 * kWidth, expected, kF32);
    });
  }
}

TEST_CASE("speculative: a convolution stays within each block") {
  constexpr int kWidth = 1056, kTaps = 3, kGroups = 66, kRows = 8;
  constexpr int kFirstRows[kRows] = {0, 0, 0, 0, 0, 5, 6, 6};
  Random random(3);
  const Floats x = random.activations(kRows, kWidth), weights = random.normals(kWidth);
  const Floats base = random.normals(size_t{kTaps} * kWidth), sums = random.normals(x.size());
  const Floats deltas = random.normals(size_t{kRows} * 2 * kTaps * kGroups);
  for (const Write write : {Write::kStore, Write::kAdd}) {
    const bool adds = write == Write::kAdd;
    std::vector<Expected> expected(x.size());
    for (size_t i = 0; i < x.size(); ++i) expected[i] = {i, adds ? sums[i] : 0, {1e-6}};
    for (int row = 0; row < kRows; ++row) {
      for (int tap = 0; tap < kTaps && row - tap >= kFirstRows[row]; ++tap) {
        const Doubles input =
            normed(x, (row - tap) * kWidth, kWidth, adds ? nullptr : weights.data());
        for (int col = 0; col < kWidth; ++col) {
          const double delta = deltas[((2 * row + 1) * kTaps + tap) * kGroups + col / 16];
          const double term = (base[tap * kWidth + col] + delta) * input[col];
          expected[row * kWidth + col].value += term;
          expected[row * kWidth + col].tolerance[kF32] += 1e-5 * std::abs(term);
        }
      }
    }
    for_each_target(adds ? "added" : "normed", [&](Target& target) {
      const auto batch = assigned(target, {1, 1, 64}, {{9, 5}, {70, 1}, {3, 2}});
      const TestTensor input(target, x, kWidth), both_sides(target, deltas, 2 * kTaps * kGroups);
      const TestTensor out(target, adds ? sums : Floats(x.size(), NAN), kWidth);
      const Array norm(target, weights), kernel(target, base);
      target.device().run(BlockConvolutionOp{
          input, adds ? Norm{} : Norm{norm.data(), kEps}, kTaps, kernel.data(),
          columns(both_sides, kTaps * kGroups, kTaps * kGroups), *batch, out, write});
      target.expect_close("convolution", out.read(), kWidth, expected, kF32);
    });
  }
}

// Row 1 is all ties, and the best of row 2 lie 1,024 apart, where one thread has them all.
TEST_CASE("speculative: only the top logits stay") {
  for (const auto& [vocab, count] : {std::pair{100, 1}, {512, 400}, {70001, 16}}) {
    Floats logits = Random(4).normals(size_t{3} * vocab), expected(logits.size(), kNeverDrafted);
    std::fill_n(&logits[vocab], vocab, 0.0F);
    for (int token = 5; token < vocab; token += 1024) logits[2 * vocab + token] += 20;
    for (int first = 0; first < 3 * vocab; first += vocab) {
      std::vector<int> order(vocab);
      std::iota(order.begin(), order.end(), first);
      std::ranges::stable_sort(order, std::greater(), [&](int i) { return logits[i]; });
      for (const int i : std::span(order).first(count)) expected[i] = logits[i];
    }
    for_each_target(fmt::format("{} of {}", count, vocab), [&](Target& target) {
      const TestTensor x(target, logits, vocab);
      target.device().run(KeepTopLogitsOp{x, count});
      target.expect(x.read() == expected, "wrong logits");
    });
  }
}

TEST_CASE("speculative: values are multiplied, and spread over a larger vocabulary") {
  constexpr int kRows = 2, kOwn = 300, kVocab = 700;
  Random random(5);
  const Floats x = random.normals(size_t{kRows} * kOwn), factors = random.normals(x.size());
  std::vector<int32_t> places = random.permutation(kVocab);
  std::ranges::replace_if(places, [](int32_t place) { return place >= kOwn; }, -1);
  Floats expected;
  for (int first = 0; first < kRows * kOwn; first += kOwn)
    for (const int32_t place : places)
      expected.push_back(place < 0 ? kNeverDrafted : x[first + place] * factors[first + place]);
  for_each_target("300 of 700", [&](Target& target) {
    const TestTensor own(target, x, kOwn), by(target, factors, kOwn), out(target, kRows, kVocab);
    const Array list(target, places);
    target.device().run(MultiplyOp{own, by.data()});
    target.device().run(MapVocabularyOp{own, list.data(), out});
    target.expect(out.read() == expected, "wrong logits");
  });
}

// Keys are zero, so a query gives the mean of the values that it sees. Each is its position.
TEST_CASE("speculative: a span's tokens all attend as its last key does") {
  constexpr int kSize = 128, kHeads = 4, kCols = (kHeads + 2) * kSize, kPast = 126;
  for (const auto& [window, tokens, last_key] :
       {std::tuple{0, 8, 7}, {70, 8, 7}, {0, 1, -1}, {63, 1, -1}}) {
    const int last = kPast + last_key;
    const double mean = (first_key(last, window) + last) / 2.0;
    std::vector<Expected> expected(size_t{kHeads} * kSize * tokens);
    for (size_t i = 0; i < expected.size(); ++i) expected[i] = {i, mean, {0.1}};
    for_each_target(
        fmt::format("{} tokens in a window of {}", tokens, window), [&](Target& target) {
          const Array<uint8_t> keys(target, size_t{4} * cache_block_bytes(TensorType::F16, kSize)),
              values(target, size_t{4} * cache_block_bytes(TensorType::F16, kSize));
          const Array frequencies(target, Floats(kSize / 2, 1));
          const std::vector<int32_t> pages = {2, 0, 3};
          const auto batch =
              target.device().create_batch({kHeads, 1, kSize, window}, {kPast, 1, 256, 8});
          const auto attend = [&](const BatchSpan& span, int cols) {
            Floats qkv(static_cast<size_t>(span.tokens) * cols);
            for (int row = 0; cols == kCols && row < span.tokens; ++row)
              std::fill_n(&qkv[(row + 1) * kCols - kSize], kSize,
                          static_cast<float>(span.position + row));
            const TestTensor projected(target, qkv, cols);
            const TestActivations queries(target, span.tokens, kHeads * kSize),
                out(target, span.tokens, kHeads * kSize);
            batch->assign({&span, 1});
            target.device().run(RopeAttentionOp{projected,
                                                {.frequencies = frequencies.data()},
                                                {},
                                                *batch,
                                                {keys.data(), values.data(), 4},
                                                queries,
                                                out});
            return out.read();
          };
          attend({0, kPast, pages, pages}, kCols);
          target.set_phase(Phase::kDecode);
          const BatchSpan span{.position = kPast,
                               .tokens = tokens,
                               .pages = pages,
                               .window_pages = pages,
                               .last_key = last_key};
          target.expect_close("means", attend(span, last_key < 0 ? kHeads * kSize : kCols),
                              kHeads * kSize, expected, kF32);
        });
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::test
