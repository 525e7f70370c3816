#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/half.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

struct Options {
  RopePairs pairs = RopePairs::kSplit;
  bool bias = false;
  bool q_norm = false;
  bool k_norm = false;
  float gain = 1;
};

class Rotary {
 public:
  Rotary(HeadShape shape, const std::vector<Chunk>& chunks, Options options)
      : shape_(shape),
        options_(options),
        cols_((shape.heads + 2 * shape.kv_heads) * shape.size),
        random_(cols_),
        paging_(random_, shape, chunks),
        qkv_(random_.activations(paging_.limits.rows, cols_)),
        bias_(random_.normals(options.bias ? cols_ : 0)),
        q_weight_(random_.normals(options.q_norm ? shape.size : 0)),
        k_weight_(random_.normals(options.k_norm ? shape.size : 0)) {
    for (int i = 0; i < shape.size; i += 2)
      frequencies_.push_back(static_cast<float>(std::pow(1e6, -1.0 * i / shape.size)));
    size_t row = 0;
    for (size_t span = 0; span < chunks.size(); ++span)
      for (int position = chunks[span].position; position < chunks[span].end(); ++position)
        solve(row++, span, position);
  }

  void check() const {
    const std::string name =
        fmt::format("{}/{} heads of {}, {} rows, {} pairs, bias {}, norms {}/{}, gain {}",
                    shape_.heads, shape_.kv_heads, shape_.size, paging_.limits.rows,
                    options_.pairs == RopePairs::kSplit ? "split" : "adjacent", options_.bias,
                    options_.q_norm, options_.k_norm, options_.gain);
    for_each_target(name, [&](Target& target) {
      const TestTensor qkv(target, qkv_, cols_);
      const Array bias(target, bias_);
      const Array q_weight(target, q_weight_);
      const Array k_weight(target, k_weight_);
      const Array frequencies(target, frequencies_);
      const Array<uint16_t> keys(target, paging_.cache_elements());
      const Array<uint16_t> values(target, paging_.cache_elements());
      const TestOperand queries(target, paging_.limits.rows, shape_.heads * shape_.size);
      const auto batch = target.device().create_batch(shape_, paging_.limits);
      batch->assign(paging_.spans);
      const HeadTransform transform{
          bias.data(),        {q_weight.data(), kQEps}, {k_weight.data(), kKEps},
          frequencies.data(), options_.pairs,           options_.gain};
      target.device().rotate_and_cache(qkv, transform, *batch,
                                       {keys.data(), values.data(), paging_.pages}, queries);
      target.expect_close("queries", queries.read(), shape_.heads * shape_.size, queries_,
                          target.promise().operands);
      check_cache(target, "keys", keys.read(), keys_);
      check_cache(target, "values", values.read(), values_);
    });
  }

 private:
  static constexpr float kQEps = 1e-2F;
  static constexpr float kKEps = 1e-1F;

  std::vector<double> head(size_t row, size_t index, const std::vector<float>& weight,
                           double eps) const {
    std::vector<double> x(shape_.size);
    double mean = 0;
    for (size_t i = 0; i < x.size(); ++i) {
      const size_t col = index * x.size() + i;
      x[i] = double{qkv_[row * cols_ + col]} + (bias_.empty() ? 0 : bias_[col]);
      mean += x[i] * x[i] / shape_.size;
    }
    for (size_t i = 0; i < weight.size(); ++i) x[i] *= weight[i] / std::sqrt(mean + eps);
    return x;
  }

  std::vector<double> rotated(const std::vector<double>& x, int position) const {
    std::vector<double> y(x.size());
    for (size_t i = 0; i < frequencies_.size(); ++i) {
      const size_t a = options_.pairs == RopePairs::kSplit ? i : 2 * i;
      const size_t b = options_.pairs == RopePairs::kSplit ? i + x.size() / 2 : 2 * i + 1;
      const double angle = static_cast<float>(position) * frequencies_[i];
      y[a] = options_.gain * (x[a] * std::cos(angle) - x[b] * std::sin(angle));
      y[b] = options_.gain * (x[a] * std::sin(angle) + x[b] * std::cos(angle));
    }
    return y;
  }

  static void add(std::vector<Expected>& to, size_t first, const std::vector<double>& head) {
    const double f32 = 0x1p-19 * std::max(std::ranges::max(head), -std::ranges::min(head));
    for (const double value : head)
      to.push_back({first++, value, {f32, f32 + 0x1p-11 * std::abs(value) + 0x1p-25}});
  }

  void solve(size_t row, size_t span, int position) {
    for (int h = 0; h < shape_.heads; ++h)
      add(queries_, queries_.size(), rotated(head(row, h, q_weight_, kQEps), position));
    for (int h = 0; h < shape_.kv_heads; ++h) {
      const size_t slot = paging_.slot(span, position, h);
      add(keys_, slot, rotated(head(row, shape_.heads + h, k_weight_, kKEps), position));
      add(values_, slot, head(row, shape_.heads + shape_.kv_heads + h, {}, 0));
    }
  }

  void check_cache(Target& target, const std::string& what, std::vector<uint16_t> cache,
                   const std::vector<Expected>& expected) const {
    constexpr uint16_t kUntouched = 0xffff;
    std::vector<float> written(cache.size());
    for (const Expected& e : expected)
      written[e.index] = f16_to_float(std::exchange(cache[e.index], kUntouched));
    target.expect_close(what, written, shape_.size, expected, kF16);
    target.expect(std::ranges::all_of(cache, [](uint16_t bits) { return bits == kUntouched; }),
                  "other " + what + " were overwritten");
  }

  HeadShape shape_;
  Options options_;
  int cols_;
  Random random_;
  Paging paging_;
  std::vector<float> qkv_, bias_, q_weight_, k_weight_, frequencies_;
  std::vector<Expected> queries_, keys_, values_;
};

TEST_CASE("rotary: each kernel once" * doctest::test_suite("quick")) {
  Rotary({4, 2, 128}, {{62, 4}, {0, 1}}, {RopePairs::kSplit, true, true, true}).check();
  Rotary({3, 1, 64}, {{62, 4}, {0, 1}}, {RopePairs::kAdjacent}).check();
}

TEST_CASE("rotary: every option" * doctest::test_suite("rotary")) {
  for (const HeadShape shape : {HeadShape{9, 3, 64}, HeadShape{8, 2, 128}})
    for (int bits = 0; bits < 32; ++bits) {
      const auto on = [&](int bit) { return (bits >> bit & 1) != 0; };
      Rotary(shape, {{60, 7}, {0, 2}, {127, 1}},
             {on(0) ? RopePairs::kSplit : RopePairs::kAdjacent, on(1), on(2), on(3),
              on(4) ? 1.14F : 1})
          .check();
    }
}

TEST_CASE("rotary: far positions, long chunks and many heads" * doctest::test_suite("rotary")) {
  Rotary({2, 1, 64}, {{131'000, 70}}, {}).check();
  Rotary({7, 1, 128}, {{5, 513}, {900, 1}}, {RopePairs::kAdjacent, true}).check();
  Rotary({64, 8, 128}, {{63, 2}}, {RopePairs::kSplit, false, true, true}).check();
}

}  // namespace
}  // namespace tessera::test
