// All ops in a row, as a model calls them: the bits depend on nothing but the inputs.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "kernels/quant/half.h"
#include "tests/kernels/attention/cache_image.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

constexpr int kWidth = 512;
constexpr int kVocab = 300;
constexpr HeadShape kShape = {4, 1, 128};
constexpr int kQkv = (kShape.heads + 2 * kShape.kv_heads) * kShape.size;
constexpr int kContext = 4200;
constexpr int kPages = 100;

using Step = std::vector<Chunk>;

// A model of one layer, with a random past in its cache. Every step has `rows` rows.
class Layer {
 public:
  Layer(Target& target, int rows) : target_(target), device_(target.device()), rows_(rows) {
    device_.reserve(rows);
  }

  // The logits and tokens of all steps. A step's first token is the last step's first winner.
  std::vector<float> run(const std::vector<Step>& steps, std::optional<uint64_t> replay_key = {}) {
    std::vector<float> history;
    for (const Step& step : steps) {
      const Paging paging(random_, kShape, step);
      REQUIRE(paging.pages <= kPages);
      target_.set_phase(std::ssize(step) == rows_ ? Phase::kDecode : Phase::kPrefill);
      batch_->assign(paging.spans);
      std::vector<Token> tokens = {~0};
      while (std::ssize(tokens) < rows_) tokens.push_back(random_.below(kVocab));
      tokens_.write(tokens);
      if (replay_key)
        device_.replay(*replay_key, [this] { forward(); });
      else
        forward();
      const std::vector<float> logits = logits_.read();
      history.insert(history.end(), logits.begin(), logits.end());
      history.push_back(static_cast<float>(sample()));
    }
    target_.expect(std::ranges::all_of(history, [](float value) { return std::isfinite(value); }),
                   "a logit is not finite");
    return history;
  }

 private:
  void forward() {
    const Norm norm{norm_weight_.data(), 1e-6F};
    const KvLayer cache{keys_.data(), values_.data(), kPages};
    device_.run(EmbedOp{*table_, tokens_.data(), chosen_.data(), 1, x_});
    device_.run(RmsNormOp{{x_, norm, a_}});
    device_.run(GemmOp{a_, *qkv_weights_, qkv_});
    device_.run(RopeCacheOp{qkv_, {.frequencies = norm_weight_.data()}, *batch_, cache, b_});
    device_.run(AttentionOp{b_, {0.1F}, *batch_, cache, a_});
    device_.run(GemmOp{a_, *down_, x_, Write::kAdd});
    device_.run(RmsNormOp{{x_, norm, a_}});
    device_.run(GatedGemmOp{a_, *gated_, b_});
    device_.run(GemmOp{b_, *down_, x_, Write::kAdd});
    device_.run(RmsNormOp{{x_, norm, a_}});
    device_.run(GemmOp{a_, *table_, logits_});
  }

  Token sample() {
    SampleRow settings{{.temperature = 1, .top_p = 0.9F, .seed = random_.bits()}};
    settings.chosen = chosen_.data();
    const Array row(target_, std::vector{settings});
    const Array<SampleResult> result(target_, 1);
    device_.run(SampleOp{{logits_.data(), 1, kVocab}, row.data(), result.data()});
    return result.read()[0].token;
  }

  std::unique_ptr<Matrix> load(TensorType type, int rows) {
    return device_.load_matrix(std::array{RandomMatrix(random_, type, rows, kWidth).host()});
  }

  std::vector<uint16_t> past() {
    std::vector<uint16_t> cache(size_t{kPages} * kShape.kv_heads * kPageTokens * kShape.size);
    for (uint16_t& value : cache) value = float_to_f16(random_.normal());
    return cache;
  }

  Target& target_;
  Device& device_;
  int rows_;
  Random random_{1};
  std::unique_ptr<Matrix> table_ = load(TensorType::Q6_K, kVocab);
  std::unique_ptr<Matrix> qkv_weights_ = load(TensorType::Q8_0, kQkv);
  std::unique_ptr<Matrix> down_ = load(TensorType::F16, kWidth);
  std::unique_ptr<Matrix> gated_ =
      device_.load_gated(RandomMatrix(random_, TensorType::Q4_K, kWidth, kWidth).host(),
                         RandomMatrix(random_, TensorType::Q4_K, kWidth, kWidth).host(), {});
  std::unique_ptr<Batch> batch_ = device_.create_batch(kShape, {rows_, rows_, kContext});
  Array<float> norm_weight_{target_, random_.normals(kWidth)};
  Array<uint16_t> keys_{target_, past()}, values_{target_, past()};
  Array<Token> tokens_{target_, static_cast<size_t>(rows_)},
      chosen_{target_, std::vector<Token>{1}};
  TestTensor x_{target_, rows_, kWidth}, qkv_{target_, rows_, kQkv},
      logits_{target_, rows_, kVocab};
  TestActivations a_{target_, rows_, kWidth}, b_{target_, rows_, kWidth};
};

void check_replay(uint64_t key, const std::vector<Step>& steps) {
  const int rows = static_cast<int>(steps[0].size());
  for_each_target(std::to_string(rows) + " sequences", [&](Target& target) {
    const std::vector<float> eager = Layer(target, rows).run(steps);
    target.expect(same_bits(Layer(target, rows).run(steps, key), eager),
                  "a replay differs from its ops");
  });
}

// Both GEMMs, behind a norm with a deferred residual add, give what they give after AddNormedOp.
void check_lazy_sum(Target& target, int rows, TensorType type) {
  Device& device = target.device();
  Random random(rows);
  const RandomMatrix first(random, type, kWidth, kWidth);
  const RandomMatrix second(random, type, kWidth, kWidth);
  const auto plain = device.load_matrix(std::array{first.host()});
  const auto gated = device.load_gated(first.host(), second.host(), {Activation::Curve::kGelu});
  device.reserve(rows);
  const TestTensor stream(target, random.activations(rows, kWidth), kWidth);
  const TestTensor branch(target, random.activations(rows, kWidth), kWidth);
  const Array inner(target, random.normals(kWidth));
  const Array outer(target, random.normals(kWidth));
  const Residual sum{stream, branch, {inner.data(), 1e-6F}, 0.8F};

  const auto results = [&](bool lazy, Norm norm, bool gate) {
    const TestTensor x(target, rows, kWidth);
    const TestTensor out(target, rows, kWidth);
    const TestActivations workspace(target, rows, kWidth);
    const TestActivations hidden(target, rows, kWidth);
    if (!lazy) device.run(AddNormedOp{sum, x});
    const Normed normed{x, norm, workspace, lazy ? sum : Residual{}};
    if (gate) {
      device.run(NormGatedGemmOp{normed, *gated, hidden});
      return std::pair(x.read(), hidden.read());
    }
    device.run(NormGemmOp{normed, *plain, out});
    return std::pair(x.read(), out.read());
  };
  const auto near = [](const std::vector<float>& values, double share) {
    const double tolerance = share * largest_magnitude(std::span(values));
    std::vector<Expected> expected;
    expected.reserve(values.size());
    for (const float value : values) expected.push_back({expected.size(), value, {tolerance}});
    return expected;
  };
  for (const Norm norm : {Norm{outer.data(), 1e-6F}, Norm{}})
    for (const bool gate : {false, true}) {
      const auto [x, product] = results(false, norm, gate);
      const auto [lazy_x, lazy_gemm] = results(true, norm, gate);
      target.expect_close("sums", lazy_x, kWidth, near(x, 0x1p-20), kF32);
      target.expect_close("products", lazy_gemm, kWidth, near(product, 0x1p-8), kF32);
    }
}

// Three sequences that decode, or that prefill a chunk.
std::vector<float> mixed_run(Target& target) {
  std::vector<float> history = Layer(target, 3).run({{{3000, 1}, {5, 1}, {700, 1}}});
  const std::vector<float> more = Layer(target, 150).run({{{2000, 1}, {100, 146}, {700, 3}}});
  history.insert(history.end(), more.begin(), more.end());
  return history;
}

TEST_CASE("layer: a graph replay" * doctest::test_suite("quick")) {
  check_replay(1, {{{3, 1}}, {{64, 1}}, {{300, 1}}});
}

TEST_CASE("layer: a replay runs a graph break's work in its place" * doctest::test_suite("quick")) {
  for_each_target("three replays", [](Target& target) {
    constexpr int kCols = 64;
    Device& device = target.device();
    const TestTensor sum(target, std::vector<float>(kCols, 1), kCols);
    const TestTensor term(target, 1, kCols);
    float next = 0;
    const auto double_sum = [&] { device.run(AddNormedOp{{.stream = sum, .branch = sum}, term}); };
    for (int replay = 0; replay < 3; ++replay)
      device.replay(0x7e57, [&] {
        double_sum();
        device.graph_break([&] { sum.write(std::vector(kCols, next += 1)); });
        device.run(AddNormedOp{{.stream = term, .branch = sum}, sum});
      });
    target.expect(sum.read() == std::vector<float>(kCols, 2 * (2 * (2 * 1 + 1) + 2) + 3),
                  "the ops and the work ran in another order");
  });
}

TEST_CASE("layer: a GEMM computes a deferred residual add" * doctest::test_suite("quick")) {
  for (const int rows : {1, 3, 40})
    for (const TensorType type : {TensorType::Q4_K, TensorType::F16})
      for_each_target(std::to_string(rows) + " rows of " + std::string(traits_of(type).name),
                      [&](Target& target) {
                        for (const Phase phase : target.gemm_phases()) {
                          target.set_phase(phase);
                          check_lazy_sum(target, rows, type);
                        }
                      });
}

TEST_SUITE_BEGIN("layer");

TEST_CASE("layer: graph replays follow changing batches") {
  check_replay(2, {{{0, 1}}, {{63, 1}}, {{64, 1}}, {{kContext - 1, 1}}, {{1, 1}}});
  check_replay(3, {{{0, 1}, {1, 1}, {2, 1}},
                   {{700, 1}, {64, 1}, {2, 1}},
                   {{9, 1}, {128, 1}, {4000, 1}},
                   {{1, 1}, {1, 1}, {1, 1}}});
  check_replay(4, {Step(40, {2, 1}), Step(40, {63, 1}), Step(40, {17, 1})});
}

TEST_CASE("layer: three runs give the same bits") {
  for_each_target("mixed steps", [](Target& target) {
    const std::vector<float> first = mixed_run(target);
    for (int repeat = 0; repeat < 2; ++repeat)
      target.expect(same_bits(mixed_run(target), first), "a repeat differs");
  });
}

TEST_CASE("layer: the CPU's bits do not depend on its threads") {
  for (const std::string& set : kernel_sets("cpu")) {
    Target alone("cpu", {.kernels = set, .threads = 1});
    const std::vector<float> first = mixed_run(alone);
    for (const int threads : {3, 32}) {
      Target many("cpu", {.kernels = set, .threads = threads});
      many.expect(same_bits(mixed_run(many), first), "differs from one thread");
    }
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::test
