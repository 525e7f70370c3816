// The encoders' ops, but for attention.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

// `size` is that of the terms whose f32 sum is `value`.
Expected sum_of(size_t index, double value, double size) {
  const double f32 = 0x1p-19 * size;
  return {index, value, {f32, f32 + 0x1p-11 * std::abs(value) + 0x1p-20}};
}

void check_layer_norm(int rows, int cols, bool in_place, bool has_out, bool has_next) {
  constexpr float kEps = 1e-3F;
  Random random(cols);
  std::vector<float> x = random.activations(rows, cols);
  for (int col = 0; col < cols; ++col) x[col] += 30;  // A mean far above the deviation.
  const std::vector<float> weight = random.normals(cols), bias = random.normals(cols);
  const std::vector<float> next = random.normals(has_next ? cols : 0);
  std::vector<Expected> normed, left;
  for (size_t first = 0; first < x.size(); first += cols) {
    const std::span row = std::span(x).subspan(first, cols);
    const double mean = std::accumulate(row.begin(), row.end(), 0.0) / cols;
    double variance = kEps;
    for (const float value : row) variance += (value - mean) * (value - mean) / cols;
    for (int col = 0; col < cols; ++col) {
      const double gain = weight[col] / std::sqrt(variance);
      const double y = (row[col] - mean) * gain + bias[col];
      const double size = (std::abs(row[col]) + std::abs(mean) + 1) * std::abs(gain) + 4;
      normed.push_back(sum_of(first + col, y, size));
      left.push_back(sum_of(first + col, (in_place ? y : row[col]) + (has_next ? next[col] : 0),
                            size + std::abs(row[col])));
    }
  }
  const std::string name =
      fmt::format("{} x {}, in place {}, next bias {}", rows, cols, in_place, has_next);
  for_each_target(name, [&](Target& target) {
    const TestTensor stream(target, x, cols);
    const Array w(target, weight), b(target, bias), next_bias(target, next);
    const TestActivations out(target, rows, cols);
    target.device().run(LayerNormOp{stream,
                                    {w.data(), b.data(), kEps},
                                    has_out ? Activations(out) : Activations{},
                                    in_place,
                                    next_bias.data()});
    target.expect_close("stream", stream.read(), cols, left, kF32);
    if (has_out)
      target.expect_close("outputs", out.read(), cols, normed,
                          target.promise().activation_precision);
  });
}

double nonlinear(Nonlinearity form, double x) {
  if (form == Nonlinearity::kGelu) return x * std::erfc(-x / std::numbers::sqrt2) / 2;
  if (form == Nonlinearity::kNone) return x;
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

// The oracle starts from the device's own GEMM, which its own tests check, so that the bound is the
// epilogue's alone. It is tight enough to tell GELU's two forms apart.
void check_bias_gemm(TensorType type, int tokens, int rows, int cols, Nonlinearity form,
                     bool has_bias, float gain = 1) {
  Random random(tokens + rows);
  const RandomMatrix weights(random, type, rows, cols);
  const std::vector<float> x = random.normals(static_cast<size_t>(tokens) * cols, gain);
  const std::vector<float> bias = random.normals(has_bias ? rows : 0);
  const std::string name = fmt::format("{} [{} x {}], {} tokens, form {}", traits_of(type).name,
                                       rows, cols, tokens, static_cast<int>(form));
  for_each_target(name, [&](Target& target) {
    Device& device = target.device();
    const auto matrix = device.load_matrix(std::array{weights.host()});
    device.reserve(tokens);
    const TestTensor input(target, x, cols), sums(target, tokens, rows);
    const TestTensor workspace(target, tokens, rows);
    const TestActivations activations(target, tokens, cols), out(target, tokens, rows);
    const Array biases(target, bias);
    device.run(ToActivationsOp{input, activations});
    device.run(GemmOp{activations, *matrix, sums});
    device.run(BiasGemmOp{activations, *matrix, biases.data(), form, workspace, out});
    std::vector<Expected> expected;
    for (const float sum : sums.read()) {
      const double biased = double{sum} + (has_bias ? bias[expected.size() % rows] : 0);
      expected.push_back(
          sum_of(expected.size(), nonlinear(form, biased), std::abs(biased) + 4 * gain));
    }
    target.expect_close("outputs", out.read(), rows, expected,
                        target.promise().activation_precision);
    if (target.promise().set == "hopper")
      target.expect(std::isnan(workspace.read().front()), "the epilogue was not fused");

    // A GEMM reads the padding of its input too.
    const RandomMatrix next(random, TensorType::F16, 16, rows);
    const auto down = device.load_matrix(std::array{next.host()});
    device.reserve(tokens);
    const TestTensor result(target, tokens, 16);
    device.run(GemmOp{out, *down, result});
    target.expect(std::ranges::all_of(result.read(), [](float sum) { return std::isfinite(sum); }),
                  "the padding is not finite");
  });
}

void check_spans(const std::vector<Chunk>& chunks, int cols) {
  constexpr Token kSeparator = 3;
  constexpr HeadShape kShape{1, 1, 64};
  Random random(cols);
  const Paging paging(random, kShape, chunks);
  const int rows = paging.limits.rows, spans = paging.limits.spans;
  const auto floats = [&](int count) { return random.normals(static_cast<size_t>(count) * cols); };
  const std::vector<float> x = floats(rows), positions = floats(paging.limits.context),
                           types = floats(2);
  std::vector<Token> tokens(rows);
  for (Token& token : tokens) token = random.below(40);
  std::vector<Expected> sums, means;
  for (size_t row = 0; const Chunk& chunk : chunks) {
    std::vector<double> mean(cols);
    size_t type = 0;
    for (size_t position = 0; std::cmp_less(position, chunk.tokens); ++position, ++row) {
      for (int col = 0; col < cols; ++col) {
        const double sum = double{x[row * cols + col]} + positions[position * cols + col] +
                           types[type * cols + col];
        sums.push_back(sum_of(sums.size(), sum, 1));
        mean[col] += sum / chunk.tokens;
      }
      if (tokens[row] == kSeparator) type = 1;
    }
    for (const double value : mean) means.push_back(sum_of(means.size(), value, 4));
  }
  for_each_target(fmt::format("{} spans of {} columns", spans, cols), [&](Target& target) {
    const auto batch = target.device().create_batch(kShape, paging.limits);
    batch->assign(paging.spans);
    const TestTensor stream(target, x, cols), pooled(target, spans, cols);
    const Array position_table(target, positions), type_table(target, types);
    const Array ids(target, tokens);
    target.device().run(AddPositionsOp{stream, *batch, position_table.data(), type_table.data(),
                                       ids.data(), kSeparator});
    target.device().run(MeanPoolOp{stream, *batch, pooled});
    target.expect_close("sums", stream.read(), cols, sums, kF32);
    target.expect_close("means", pooled.read(), cols, means, kF32);
  });
}

// Pixels, then positions, then another tensor, and then a scale and a clamp.
void check_elementwise(int rows, int cols, int terms) {
  constexpr int kTableRows = 7;
  constexpr float kLow = -1.5F, kHigh = 2.5F;
  Random random(cols);
  const size_t count = static_cast<size_t>(rows) * cols;
  std::vector<uint8_t> pixels(count);
  for (uint8_t& pixel : pixels) pixel = random.bits();
  std::vector<int32_t> chosen(static_cast<size_t>(rows) * terms);
  for (int32_t& row : chosen) row = random.below(kTableRows);
  const std::vector<float> scale = random.normals(cols, 0.01F), bias = random.normals(cols);
  const std::vector<float> table = random.normals(size_t{kTableRows} * cols);
  const std::vector<float> weights = random.normals(chosen.size());
  std::vector<Expected> bags, results;
  for (size_t i = 0; i < count; ++i) {
    const size_t col = i % cols;
    double bag = 0;
    for (size_t term = i / cols * terms; term < (i / cols + 1) * terms; ++term)
      bag += double{weights[term]} * table[static_cast<size_t>(chosen[term]) * cols + col];
    const double sum = pixels[i] * double{scale[col]} + bias[col] + 2 * bag;
    bags.push_back(sum_of(i, bag, terms));
    results.push_back(
        sum_of(i, std::clamp<double>(sum * bias[col] + scale[col], kLow, kHigh), 8.0 * terms));
  }
  for_each_target(fmt::format("{} x {}, {} terms", rows, cols, terms), [&](Target& target) {
    Device& device = target.device();
    const Array bytes(target, pixels);
    const Array indices(target, chosen);
    const Array scales(target, scale), biases(target, bias), entries(target, table),
        shares(target, weights);
    const TestTensor x(target, rows, cols), bag(target, rows, cols);
    device.run(PixelsOp{bytes.data(), scales.data(), biases.data(), x});
    device.run(EmbeddingBagOp{entries.data(), indices.data(), shares.data(), terms, bag});
    device.run(
        EmbeddingBagOp{entries.data(), indices.data(), shares.data(), terms, x, Write::kAdd});
    device.run(AddOp{x, bag});
    device.run(AffineOp{x, biases.data(), scales.data()});
    device.run(AffineOp{.x = x, .low = kLow, .high = kHigh});
    target.expect_close("bags", bag.read(), cols, bags, kF32);
    target.expect_close("results", x.read(), cols, results, kF32);
  });
}

TEST_CASE("encoder: each kernel once" * doctest::test_suite("quick")) {
  check_layer_norm(3, 72, true, true, true);
  check_bias_gemm(TensorType::F16, 9, 72, 64, Nonlinearity::kGelu, true);
  check_spans({{0, 5}, {0, 70}}, 24);
  check_elementwise(3, 20, 4);
}

TEST_SUITE_BEGIN("encoder");

TEST_CASE("encoder: LayerNorm") {
  for (const int cols : {8, 384, 1152, 4608, 7000}) {
    check_layer_norm(5, cols, false, true, false);
    check_layer_norm(5, cols, false, true, true);
    check_layer_norm(5, cols, true, true, true);
    check_layer_norm(5, cols, true, false, false);
  }
}

TEST_CASE("encoder: a GEMM's bias and nonlinearity") {
  using enum Nonlinearity;
  for (const Nonlinearity form : {kNone, kGelu, kGeluTanh}) {
    check_bias_gemm(TensorType::F16, 1, 200, 384, form, true);
    check_bias_gemm(TensorType::BF16, 130, 264, 200, form, false);
    check_bias_gemm(TensorType::Q8_0, 70, 128, 256, form, true);
  }
  check_bias_gemm(TensorType::F16, 1000, 4304, 64, kGeluTanh, true);
}

TEST_CASE("encoder: a biased GEMM's results may exceed f16's range") {
  check_bias_gemm(TensorType::F16, 20, 128, 256, Nonlinearity::kGelu, true, 1e6F);
}

TEST_CASE("encoder: positions, token types and mean pooling") {
  check_spans({{0, 1}, {0, 300}, {0, 64}, {0, 2}, {0, 65}}, 384);
  check_spans(std::vector<Chunk>(100, {0, 9}), 1000);
}

TEST_CASE("encoder: pixels, embedding bags, sums and clamps") {
  check_elementwise(33, 588, 1);
  check_elementwise(5, 1152, 16);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::test
