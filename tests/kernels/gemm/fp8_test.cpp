// GEMMs of FP8 weights, on the cards that keep them so.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

double e4m3(int code) {
  const int exponent = code >> 3 & 15, mantissa = code & 7;
  return (code > 127 ? -1 : 1) *
         std::ldexp(exponent == 0 ? mantissa : 8 + mantissa, std::max(exponent, 1) - 10);
}

// Every code but NaN, with a scale of its own for each block of each row.
struct Fp8Matrix {
  Fp8Matrix(Random& random, int rows, int cols) : rows(rows), cols(cols) {
    while (std::ssize(values) < int64_t{rows} * cols) {
      const float scale = random.between(1e-4F, 1e-3F);
      bytes.resize(bytes.size() + sizeof scale);
      std::memcpy(&bytes[bytes.size() - sizeof scale], &scale, sizeof scale);
      for (int i = 0; i < kFp8Type.block_weights; ++i) {
        bytes.push_back(random.below(127) + 128 * random.below(2));
        values.push_back(e4m3(bytes.back()) * scale);
      }
    }
  }

  HostMatrix host() const { return {TensorType::FP8, rows, cols, bytes.data()}; }

  int rows, cols;
  std::vector<uint8_t> bytes;
  std::vector<double> values;
};

struct Dot {
  double value = 0;
  double spread = 0;  // The root of the terms' squares.
};

Dot dot(const float* x, const Fp8Matrix& w, size_t row) {
  Dot sum;
  for (int col = 0; col < w.cols; ++col) {
    const double term = x[col] * w.values[row * w.cols + col];
    sum.value += term;
    sum.spread += term * term;
  }
  return {sum.value, std::sqrt(sum.spread)};
}

// With `exact`, inputs are E4M3 numbers times a power of two, so rounding them loses nothing.
std::vector<float> inputs(Random& random, int tokens, int cols, bool exact) {
  if (!exact) return random.activations(tokens, cols);
  std::vector<float> x;
  for (int token = 0; token < tokens; ++token)
    for (int col = 0; col < cols; ++col)
      x.push_back(static_cast<float>(
          std::ldexp(e4m3(56 + random.below(24) + 128 * random.below(2)), token % 9 - 6)));
  return x;
}

// A term's relative error, over a row. E4M3 rounds by at most 2^-4, and FP8's sums keep 14 bits.
double tolerance(Phase phase, bool exact) {
  return phase == Phase::kPrefill && !exact ? 0x1p-4 * 3 : 0x1p-7;
}

template <class Test>
void on_fp8_cards(const std::string& name, const Test& test) {
  const auto in_phases = [&](Target& target) {
    if (!target.device().info().has_fp8) return;
    for (const Phase phase : kPhases) {
      target.begin(fmt::format("{}, in {}", name, name_of(phase)));
      target.set_phase(phase);
      test(target);
      if (phase == Phase::kPrefill)
        target.expect_kernels(
            "gemm", {target.promise().set == "hopper" ? "gemm/fp8-wgmma" : "gemm/fp8-mma"});
    }
  };
  for_each_target(name, in_phases, Where::kGpus);
}

void check_gemm(int tokens, const std::vector<int>& part_rows, int cols, bool exact, Write write) {
  if (!has_gpu()) return;
  Random random(tokens + cols);
  std::vector<Fp8Matrix> parts;
  std::vector<HostMatrix> hosts;
  std::vector<std::pair<size_t, int>> sources;  // The part and the row of each output.
  parts.reserve(part_rows.size());
  for (const int rows : part_rows) {
    for (int row = 0; row < rows; ++row) sources.emplace_back(parts.size(), row);
    hosts.push_back(parts.emplace_back(random, rows, cols).host());
  }
  const auto rows = static_cast<int>(sources.size());
  const std::vector<float> x = inputs(random, tokens, cols, exact);
  const std::vector<float> before = random.normals(static_cast<size_t>(tokens) * rows, 0.01F);
  const size_t stride = before.size() * cols > size_t{1} << 28 ? 97 : 1;
  on_fp8_cards(fmt::format("{} tokens, [{} x {}]", tokens, rows, cols), [&](Target& target) {
    std::vector<Expected> expected;
    for (size_t i = 0; i < before.size(); i += stride) {
      const auto [part, row] = sources[i % rows];
      const Dot sum = dot(&x[i / rows * cols], parts[part], row);
      expected.push_back({i,
                          sum.value + (write == Write::kAdd ? before[i] : 0),
                          {tolerance(target.phase(), exact) * sum.spread}});
    }
    const auto matrix = target.device().load_matrix(hosts);
    target.device().reserve(tokens);
    const TestTensor input(target, x, cols);
    const TestTensor out =
        write == Write::kAdd ? TestTensor(target, before, rows) : TestTensor(target, tokens, rows);
    const TestActivations activations(target, tokens, cols);
    target.device().run(ToActivationsOp{input, activations});
    target.device().run(GemmOp{activations, *matrix, out, write});
    target.expect_close("outputs", out.read(), rows, expected, kF32);
  });
}

TEST_CASE("fp8: each kernel once" * doctest::test_suite("quick")) {
  check_gemm(3, {40}, 256, true, Write::kStore);
}

TEST_SUITE_BEGIN("fp8");

TEST_CASE("fp8: GEMMs of inputs that E4M3 holds exactly") {
  for (const int tokens : {1, 7, 40, 130, 300})
    for (const int cols : {128, 384, 2048})
      check_gemm(tokens, {200}, cols, true, tokens % 2 == 0 ? Write::kAdd : Write::kStore);
  check_gemm(70, {128, 40, 24}, 640, true, Write::kStore);
  check_gemm(5, {32}, 17408, true, Write::kStore);
}

TEST_CASE("fp8: large GEMMs take the widest tiles") {
  for (const int tokens : {500, 2000}) check_gemm(tokens, {4224}, 640, true, Write::kAdd);
}

TEST_CASE("fp8: other inputs are rounded once") {
  check_gemm(50, {160}, 1024, false, Write::kStore);
}

TEST_CASE("fp8: a gated GEMM") {
  constexpr int kTokens = 90, kRows = 136, kCols = 512;
  if (!has_gpu()) return;
  Random random(1);
  const Fp8Matrix gate(random, kRows, kCols), up(random, kRows, kCols);
  const std::vector<float> x = inputs(random, kTokens, kCols, true);
  std::vector<Expected> expected;
  for (size_t i = 0; i < size_t{kTokens} * kRows; ++i) {
    const Dot g = dot(&x[i / kRows * kCols], gate, i % kRows);
    const Dot u = dot(&x[i / kRows * kCols], up, i % kRows);
    const double error =
        g.spread * std::abs(u.value) + u.spread * (std::abs(g.value) + g.spread / 8);
    expected.push_back({i, g.value / (1 + std::exp(-g.value)) * u.value, {0x1p-7 * error}});
  }
  on_fp8_cards("gated", [&](Target& target) {
    const auto matrix = target.device().load_gated(gate.host(), up.host(), {});
    target.device().reserve(kTokens);
    const TestTensor input(target, x, kCols);
    const TestActivations activations(target, kTokens, kCols), out(target, kTokens, kRows);
    target.device().run(NormGatedGemmOp{{input, {}, activations}, *matrix, out});
    target.expect_close("outputs", out.read(), kRows, expected, kF32);
  });
}

TEST_CASE("fp8: a row's bits do not depend on the others") {
  constexpr int kTokens = 2100, kRows = 4096, kCols = 384;
  if (!has_gpu()) return;
  Random random(2);
  const Fp8Matrix weights(random, kRows, kCols);
  const std::vector<float> x = random.activations(kTokens, kCols);
  on_fp8_cards("invariance", [&](Target& target) {
    const auto matrix = target.device().load_matrix(std::array{weights.host()});
    target.device().reserve(kTokens);
    const TestTensor input(target, x, kCols);
    const auto first_row = [&](int tokens) {
      const TestActivations activations(target, tokens, kCols);
      const TestTensor out(target, tokens, kRows);
      target.device().run(
          NormGemmOp{{{input.data(), tokens, kCols}, {}, activations}, *matrix, out});
      std::vector<float> all = out.read();
      all.resize(kRows);
      return all;
    };
    for (const int tokens : {5, 100, target.phase() == Phase::kPrefill ? kTokens : 128})
      target.expect(same_bits(first_row(1), first_row(tokens)),
                    fmt::format("{} tokens change the first", tokens));
  });
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::test
