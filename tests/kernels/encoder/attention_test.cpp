// An encoder's attention: padded heads, their norms, RoPE over a grid, and no causal mask.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <cmath>

#include "kernels/quant/half.h"
#include "tests/kernels/attention/attention_oracle.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

enum class Rope : uint8_t { kNone, kAcrossHalves, kWithinHalves };

class EncoderAttention {
 public:
  EncoderAttention(int heads, int size, const std::vector<int>& lengths, Rope rope, bool norms)
      : shape_{heads, heads, padded_head_size(size)},
        size_(size),
        cols_(heads * size),
        rope_(rope),
        random_(cols_),
        paging_(random_, shape_, chunks_of(lengths)),
        qkv_(random_.normals(size_t{3} * cols_ * paging_.limits.rows)) {
    for (BatchSpan& span : paging_.spans) span.bidirectional = true;
    for (float& value : qkv_) value = f16_to_float(float_to_f16(value));
    for (std::vector<float>& weight : weights_) weight = random_.normals(norms ? size : 0);
    for (int i = 0; i < size / 4; ++i) frequencies_.push_back(std::pow(100.0F, -4.0F * i / size));
    for (int i = 0; rope != Rope::kNone && i < 2 * paging_.limits.rows; ++i)
      coordinates_.push_back(random_.below(100));
  }

  void check() const {
    const std::vector<Expected> expected = solve();
    const int rows = paging_.limits.rows;
    const std::string name = fmt::format("{} heads of {}, {} rows, RoPE {}", shape_.heads, size_,
                                         rows, static_cast<int>(rope_));
    for_each_target(name, [&](Target& target) {
      Device& device = target.device();
      const TestTensor input(target, qkv_, 3 * cols_);
      const TestActivations qkv(target, rows, 3 * cols_), out(target, rows, cols_);
      const TestActivations queries(target, rows, shape_.heads * shape_.size);
      const TestActivations results(target, rows, shape_.heads * shape_.size);
      const Array<uint16_t> keys(target, paging_.cache_elements());
      const Array<uint16_t> values(target, paging_.cache_elements());
      const Array q_weight(target, weights_[0]), k_weight(target, weights_[1]),
          v_weight(target, weights_[2]), frequencies(target, frequencies_);
      const Array coordinates(target, coordinates_);
      const auto batch = device.create_batch(shape_, paging_.limits);
      batch->assign(paging_.spans);
      device.run(ToActivationsOp{input, qkv});
      device.run(EncoderAttentionOp{
          .qkv = qkv,
          .q_norm = {q_weight.data(), kEps},
          .k_norm = {k_weight.data(), kEps},
          .v_norm = {v_weight.data(), kEps},
          .rope = {coordinates.data(), frequencies.data(), rope_ == Rope::kWithinHalves},
          .scale = scale(),
          .batch = *batch,
          .cache = {keys.data(), values.data(), paging_.pages},
          .queries = queries,
          .results = results,
          .out = out});
      target.expect_close("outputs", out.read(), cols_, expected, kF16);
      target.expect_kernels("attention", {target.promise().attention(Phase::kPrefill, shape_)});
    });
  }

 private:
  static constexpr float kEps = 0.1F;

  static std::vector<Chunk> chunks_of(const std::vector<int>& lengths) {
    std::vector<Chunk> chunks;
    chunks.reserve(lengths.size());
    for (const int tokens : lengths) chunks.push_back({0, tokens});
    return chunks;
  }

  float scale() const { return 2 / std::sqrt(static_cast<float>(size_)); }

  // The pair of columns `a` and `b` is number `index` of the quarter that follows `axis`.
  void rotate(std::span<float> head, size_t row) const {
    const size_t quarter = size_ / 4;
    for (size_t axis = 0; axis < 2; ++axis)
      for (size_t index = 0; index < quarter; ++index) {
        const bool within = rope_ == Rope::kWithinHalves;
        float& a = head[index + axis * (within ? 2 * quarter : quarter)];
        float& b = (&a)[within ? quarter : 2 * quarter];
        const double angle = static_cast<float>(coordinates_[2 * row + axis]) * frequencies_[index];
        const double first = a * std::cos(angle) - b * std::sin(angle);
        b = static_cast<float>(a * std::sin(angle) + b * std::cos(angle));
        a = static_cast<float>(first);
      }
  }

  std::vector<float> transformed() const {
    std::vector<float> heads = qkv_;
    for (size_t first = 0; first < heads.size(); first += size_) {
      const std::span head = std::span(heads).subspan(first, size_);
      const size_t part = first / cols_ % 3;
      double mean = kEps;
      for (const float value : head) mean += double{value} * value / size_;
      for (size_t i = 0; i < weights_[part].size(); ++i)
        head[i] = static_cast<float>(double{head[i]} * weights_[part][i] / std::sqrt(mean));
      if (rope_ != Rope::kNone && part < 2) rotate(head, first / cols_ / 3);
    }
    return heads;
  }

  // Every back end rounds the keys and values to f16, which the oracle allows for in a quantised
  // cache.
  std::vector<Expected> solve() const {
    const std::vector<float> heads = transformed();
    const auto at = [&](size_t row, size_t part, size_t head) {
      return &heads[(3 * row + part) * cols_ + head * size_];
    };
    std::vector<Expected> expected(heads.size() / 3);
    size_t first_row = 0;
    for (const BatchSpan& span : paging_.spans) {
      parallel_for(span.tokens * shape_.heads, [&](int pair) {
        const size_t row = first_row + pair / shape_.heads, head = pair % shape_.heads;
        Query query{.q = {at(row, 0, head), static_cast<size_t>(size_)},
                    .scale = scale(),
                    .types = {TensorType::Q8_0, TensorType::Q8_0}};
        for (size_t key = first_row; key < first_row + span.tokens; ++key)
          query.keys.push_back({at(key, 1, head), at(key, 2, head)});
        const size_t first = row * cols_ + head * size_;
        solve_attention(query, first, std::span(expected).subspan(first, size_));
      });
      first_row += span.tokens;
    }
    return expected;
  }

  HeadShape shape_;
  int size_, cols_;
  Rope rope_;
  Random random_;
  Paging paging_;
  std::vector<float> qkv_, frequencies_;
  std::array<std::vector<float>, 3> weights_;  // Of the norms of q, k and v.
  std::vector<int32_t> coordinates_;
};

TEST_CASE("encoder attention: each kernel once" * doctest::test_suite("quick")) {
  EncoderAttention(2, 24, {5, 70}, Rope::kWithinHalves, true).check();
}

TEST_SUITE_BEGIN("encoder");

TEST_CASE("encoder attention: packed sequences see all of themselves and nothing else") {
  for (const int size : {32, 64})
    EncoderAttention(3, size, {1, 64, 65, 300, 2, 129}, Rope::kNone, false).check();
}

TEST_CASE("encoder attention: RoPE over a grid, with and without norms") {
  for (const int size : {64, 72, 128, 136})
    for (const Rope rope : {Rope::kAcrossHalves, Rope::kWithinHalves})
      EncoderAttention(size == 72 ? 16 : 2, size, {150, 36}, rope, rope == Rope::kWithinHalves)
          .check();
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::test
