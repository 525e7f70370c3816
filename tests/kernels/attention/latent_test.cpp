// Multi-head latent attention: its RoPE and cache write, and attention over its keys of 576.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "kernels/quant/half.h"
#include "tests/kernels/attention/attention_oracle.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

constexpr int kHeadSize = 96;  // Before absorption.
constexpr int kLowRank = 8;    // Columns before the latent vector.
constexpr float kEps = 0.1F, kScale = 0.08F;

// One step. The cache holds its sequences' earlier keys, and NaN everywhere else.
class LatentStep {
 public:
  LatentStep(int heads, const std::vector<Chunk>& chunks, RopePairs pairs = RopePairs::kAdjacent)
      : shape_{heads, 1, kLatentKeySize},
        pairs_(pairs),
        random_(heads),
        paging_(random_, shape_, chunks),
        past_(paging_.cache_elements(), float_to_f16(NAN)) {
    for (size_t span = 0; span < chunks.size(); ++span)
      for (int position = 0; position < chunks[span].end(); ++position) {
        if (position >= chunks[span].position) {
          rows_.push_back({span, position});
          continue;
        }
        std::generate_n(&past_[paging_.slot(span, position, 0)], kLatentKeySize,
                        [&] { return float_to_f16(random_.normal()); });
      }
    absorbed_ = random_.normals(rows_.size() * heads * kLatentSize);
    heads_ = random_.normals(rows_.size() * heads * kHeadSize, 2);
    compressed_ = random_.normals(rows_.size() * (kLowRank + kLatentKeySize), 2);
    for (int i = 0; i < kLatentSize; ++i) norm_.push_back(random_.between(0.5F, 1.5F));
    for (int i = 0; i < kRopeColumns / 2; ++i) frequencies_.push_back(random_.between(0, 1));
  }

  void check() const {
    const std::string name = fmt::format("{} heads, {} rows", shape_.heads, rows_.size());
    for_each_target(name, [&](Target& target) {
      for (const Phase phase : kPhases) {
        target.begin(fmt::format("{}, in {}", name, name_of(phase)));
        target.set_phase(phase);
        run(target);
      }
    });
  }

 private:
  struct Row {
    size_t span;
    int position;
  };

  // Appends a key or a query, as f16 would hold it.
  void expect_row(const float* latent, const float* weights, const float* rope, int position,
                  std::vector<Expected>& out) const {
    const double squares = std::inner_product(latent, latent + kLatentSize, latent, 0.0);
    const double gain = 1 / std::sqrt(squares / kLatentSize + kEps);
    std::vector<double> row(kLatentKeySize);
    for (int i = 0; i < kLatentSize; ++i)
      row[i] = latent[i] * (weights != nullptr ? gain * weights[i] : 1);
    for (int pair = 0; pair < kRopeColumns / 2; ++pair) {
      const int a = pairs_ == RopePairs::kSplit ? pair : 2 * pair;
      const int b = a + (pairs_ == RopePairs::kSplit ? kRopeColumns / 2 : 1);
      const double angle = static_cast<float>(position) * frequencies_[pair];
      row[kLatentSize + a] = rope[a] * std::cos(angle) - rope[b] * std::sin(angle);
      row[kLatentSize + b] = rope[a] * std::sin(angle) + rope[b] * std::cos(angle);
    }
    for (const double value : row)
      out.push_back({out.size(), value, {1e-5, 0x1p-11 * std::abs(value) + 1e-5}});
  }

  void check_inputs(Target& target, const std::vector<float>& queries,
                    const std::vector<float>& cache) const {
    std::vector<Expected> expected_queries, expected_keys;
    std::vector<float> keys;
    for (size_t row = 0; row < rows_.size(); ++row) {
      const auto [span, position] = rows_[row];
      for (size_t i = row * shape_.heads; i < (row + 1) * shape_.heads; ++i)
        expect_row(&absorbed_[i * kLatentSize], nullptr,
                   &heads_[(i + 1) * kHeadSize - kRopeColumns], position, expected_queries);
      const float* latent = &compressed_[row * (kLowRank + kLatentKeySize) + kLowRank];
      expect_row(latent, norm_.data(), latent + kLatentSize, position, expected_keys);
      std::copy_n(&cache[paging_.slot(span, position, 0)], kLatentKeySize,
                  std::back_inserter(keys));
    }
    target.expect_close("queries", queries, shape_.heads * kLatentKeySize, expected_queries,
                        target.promise().activation_precision);
    target.expect_close("keys", keys, kLatentKeySize, expected_keys, kF16);
  }

  // From the queries and keys that the device wrote.
  std::vector<Expected> solve(const std::vector<float>& queries,
                              const std::vector<float>& cache) const {
    std::vector<Expected> expected(absorbed_.size());
    parallel_for(static_cast<int>(rows_.size()) * shape_.heads, [&](size_t pair) {
      const auto [span, position] = rows_[pair / shape_.heads];
      Query query{.q = {&queries[pair * kLatentKeySize], kLatentKeySize}, .scale = kScale};
      for (int key = 0; key <= position; ++key) {
        const float* row = &cache[paging_.slot(span, key, 0)];
        query.keys.push_back({row, row});
      }
      solve_attention(query, pair * kLatentSize, {&expected[pair * kLatentSize], kLatentSize});
    });
    return expected;
  }

  void run(Target& target) const {
    Device& device = target.device();
    const int rows = paging_.limits.rows;
    const TestTensor absorbed(target, absorbed_, shape_.heads * kLatentSize);
    const TestTensor heads(target, heads_, shape_.heads * kHeadSize);
    const TestTensor compressed(target, compressed_, kLowRank + kLatentKeySize);
    const Array norm(target, norm_);
    const Array frequencies(target, frequencies_);
    const Array keys(target, past_);
    const TestActivations queries(target, rows, shape_.heads * kLatentKeySize);
    const TestActivations out(target, rows, shape_.heads * kLatentSize);
    const KvLayer cache{keys.data(), keys.data(), paging_.pages};
    const auto batch = device.create_batch(shape_, paging_.limits);
    batch->assign(paging_.spans);
    device.run(RopeCacheLatentOp{absorbed,
                                 heads,
                                 columns(compressed, kLowRank, kLatentKeySize),
                                 {norm.data(), kEps},
                                 frequencies.data(),
                                 pairs_,
                                 *batch,
                                 cache,
                                 queries});
    device.run(AttentionOp{queries, {kScale}, *batch, cache, out});

    const std::vector<float> written = queries.read();
    std::vector<float> cached;
    std::ranges::transform(keys.read(), std::back_inserter(cached), f16_to_float);
    check_inputs(target, written, cached);
    target.expect_close("outputs", out.read(), shape_.heads * kLatentSize, solve(written, cached),
                        target.promise().activation_precision);
    target.expect_kernels("attention", {target.promise().attention(target.phase(), shape_)});
  }

  HeadShape shape_;
  RopePairs pairs_;
  Random random_;
  Paging paging_;
  std::vector<uint16_t> past_;
  std::vector<Row> rows_;
  std::vector<float> absorbed_, heads_, compressed_, norm_, frequencies_;
};

TEST_CASE("latent attention: each kernel once" * doctest::test_suite("quick")) {
  LatentStep(20, {{200, 1}, {60, 9}, {0, 2}}).check();
}

TEST_CASE("latent attention: ragged and long batches" * doctest::test_suite("attention")) {
  LatentStep(3, {{0, 70}, {63, 1}, {64, 1}, {127, 4}, {0, 1}}, RopePairs::kSplit).check();
  LatentStep(10, {{2500, 1}, {300, 3}}).check();
}

}  // namespace
}  // namespace tessera::test
