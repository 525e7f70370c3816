#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

using enum TensorType;

constexpr int kTokenCounts[] = {1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 32, 33, 64, 65, 127, 129, 300, 513};
constexpr size_t kGroup = 32;

// The size of each group of 32 values in a row.
struct Sizes {
  explicit Sizes(std::span<const float> row)
      : peaks((row.size() + kGroup - 1) / kGroup), squares(peaks.size()) {
    for (size_t i = 0; i < row.size(); ++i) {
      peaks[i / kGroup] = std::max<double>(peaks[i / kGroup], std::abs(row[i]));
      squares[i / kGroup] += double{row[i]} * row[i];
    }
    peak = std::ranges::max(peaks);
  }

  std::vector<double> peaks, squares;
  double peak;
};

// Rounding errors are independent, so they add in squares. Four times the root of the squared
// worst cases is seven standard deviations. A weight counts as its group's largest, since a format
// may form it as the difference of two such numbers.
Expected dot(std::span<const float> x, const Sizes& x_sizes, std::span<const float> w,
             const Sizes& w_sizes) {
  Expected result;
  for (size_t i = 0; i < x.size(); ++i) result.value += double{x[i]} * w[i];
  double products = 0;
  double weights = 0;
  double steps = 0;
  for (size_t g = 0; g < x_sizes.peaks.size(); ++g) {
    const double weight = w_sizes.peaks[g] * w_sizes.peaks[g];
    products += weight * x_sizes.squares[g];
    weights += weight * kGroup;
    steps += weight * kGroup * x_sizes.peaks[g] * x_sizes.peaks[g];
  }
  const double f32 = 0x1p-24 * (4 + std::sqrt(x.size())) * std::sqrt(products);
  // The activation, the weight's scale and the weight round; the smallest activations underflow.
  const double f16 =
      0x1p-11 * std::sqrt(3 * products) + 0x1p-25 * x_sizes.peak * std::sqrt(weights);
  const double int8 = std::sqrt(steps) / 254;
  result.tolerance = {4 * f32, 4 * (f32 + f16), 4 * (f32 + std::hypot(f16, int8))};
  return result;
}

Expected gate(const Expected& g, const Expected& up) {
  const double silu = g.value / (1 + std::exp(-g.value));
  Expected result{.value = silu * up.value};
  for (const Precision p : {kF32, kF16, kInt8})  // silu's slope is below 1.1.
    result.tolerance[p] = 1.1 * g.tolerance[p] * (std::abs(up.value) + up.tolerance[p]) +
                          std::abs(silu) * up.tolerance[p] +
                          (p == kF32 ? 0x1p-20 : 0x1p-10) * std::abs(result.value);
  return result;
}

constexpr float kNormEps = 1e-3F;  // Enough to matter in the smallest rows.

std::vector<float> normalised(std::vector<float> x, const std::vector<float>& weight) {
  for (float* row = x.data(); row != x.data() + x.size(); row += weight.size()) {
    double squares = 0;
    for (size_t i = 0; i < weight.size(); ++i) squares += double{row[i]} * row[i];
    const double gain = 1 / std::sqrt(squares / static_cast<double>(weight.size()) + kNormEps);
    for (size_t i = 0; i < weight.size(); ++i)
      row[i] = static_cast<float>(gain * row[i] * weight[i]);
  }
  return x;
}

enum class Outliers : uint8_t { kNone, kInInputs, kInNorm };

enum class Op : uint8_t { kStore, kAdd, kGated };

struct Part {
  TensorType type;
  int rows;
};

class Product {
 public:
  Product(const std::vector<Part>& parts, int cols, Op op = Op::kStore)
      : cols_(cols), op_(op), random_(cols + parts[0].rows) {
    name_ = std::array{"linear", "linear, adding,", "gated_linear"}[static_cast<size_t>(op)];
    matrices_.reserve(parts.size());
    for (const Part& part : parts) {
      parts_.push_back(matrices_.emplace_back(random_, part.type, part.rows, cols).host());
      rows_ = op == Op::kGated ? part.rows : rows_ + part.rows;
      name_ += fmt::format(" {}[{} x {}]", traits_of(part.type).name, part.rows, cols);
    }
  }

  // On random activations. Each oracle is computed once, and each target loads the weights once.
  void check(std::span<const int> token_counts, Where where = Where::kEverywhere) {
    std::vector<Problem> problems;
    for (const int tokens : token_counts)
      problems.push_back(
          solve(exact_ ? int8_activations(tokens) : random_.activations(tokens, cols_)));
    for_each_target(
        name_,
        [&](Target& target) {
          const auto matrix = load(target, std::ranges::max(token_counts));
          for (const Problem& problem : problems) {
            const TestTensor x(target, problem.x, cols_);
            const TestOperand operand(target, problem.tokens, cols_);
            target.device().to_operand(x, operand);
            run(target, *matrix, operand, problem);
          }
        },
        where);
  }
  // On activations that int8 holds exactly, so that their rounding cannot hide a small fault.
  void check_exactly(std::initializer_list<int> token_counts) {
    exact_ = true;
    check(token_counts);
  }

  void check(std::initializer_list<int> token_counts, Where where = Where::kEverywhere) {
    check(std::span(token_counts), where);
  }

  // With the norm left to the product.
  void check_normed(std::initializer_list<int> token_counts, Outliers outliers = Outliers::kNone) {
    name_ = "normed " + name_ +
            std::array{"", ", outlying inputs", ", outlying norm"}[static_cast<size_t>(outliers)];
    std::vector<float> weight = random_.normals(cols_);
    if (outliers == Outliers::kInNorm) weight[random_.below(cols_)] = 1e5F;
    // An f32 sum of squares may drop the small ones after an outlier.
    const double gain_error = outliers == Outliers::kInInputs ? 0x1p-25 * cols_ : 0;
    std::vector<Problem> problems;
    for (const int tokens : token_counts) {
      std::vector<float> x = random_.activations(tokens, cols_);
      for (int token = 0; outliers == Outliers::kInInputs && token < tokens; token += 2)
        x[token * cols_ + random_.below(cols_)] = token % 4 == 0 ? 1e5F : -1e5F;
      problems.push_back(solve(normalised(x, weight), gain_error));
      problems.back().x = std::move(x);
    }
    for_each_target(name_, [&](Target& target) {
      const auto matrix = load(target, std::ranges::max(token_counts));
      const Array norm_weight(target, weight);
      for (const Problem& problem : problems) {
        const TestTensor x(target, problem.x, cols_);
        const TestOperand room(target, problem.tokens, cols_);
        run(target, *matrix, room, problem, Normed{x, {norm_weight.data(), kNormEps}, room});
        target.expect(same_bits(x.read(), problem.x), "the input was overwritten");
      }
    });
  }

  // On what an earlier op left in `x`. Returns the result of a gated product.
  std::unique_ptr<TestOperand> check_on(Target& target, const TestOperand& x) {
    const Problem problem = solve(x.read());
    return run(target, *load(target, problem.tokens), x, problem);
  }

 private:
  struct Problem {
    int tokens;
    std::vector<float> x, addend;
    std::vector<Expected> expected;
  };

  std::vector<float> int8_activations(int tokens) {
    std::vector<float> x(static_cast<size_t>(tokens) * cols_);
    for (size_t first = 0; first < x.size(); first += kGroup) {
      const float step = std::ldexp(1.0F, -5 - random_.below(3));
      for (size_t i = 0; i < kGroup; ++i) x[first + i] = step * (random_.below(255) - 127);
      x[first + random_.below(kGroup)] = step * 127;
    }
    return x;
  }

  std::vector<float> weights(int row) const {
    auto part = parts_.begin();
    for (; row >= part->rows; ++part) row -= part->rows;
    std::vector<float> values(cols_);
    decode_row(*part, row, values.data());
    return values;
  }

  // A large product is sampled: in each of its columns, a few tokens from all over the batch.
  Problem solve(std::vector<float> x, double gain_error = 0) {
    const int tokens = static_cast<int>(x.size()) / cols_;
    Problem problem{tokens, std::move(x)};
    if (op_ == Op::kAdd) problem.addend = random_.normals(static_cast<size_t>(tokens) * rows_);
    const auto input = [&](size_t token) {
      return std::span(problem.x).subspan(token * cols_, cols_);
    };
    std::vector<Sizes> x_sizes;
    x_sizes.reserve(tokens);
    for (int token = 0; token < tokens; ++token) x_sizes.emplace_back(input(token));
    const size_t samples = std::min(tokens, std::max(8, (1 << 27) / cols_ / rows_));
    problem.expected.resize(samples * rows_);
    parallel_for(rows_, [&](int row) {
      const std::vector<float> w = weights(row);
      const std::vector<float> up = op_ == Op::kGated ? weights(rows_ + row) : w;
      const Sizes w_sizes(w);
      const Sizes up_sizes(up);
      for (size_t sample = 0; sample < samples; ++sample) {
        const size_t token = (sample * tokens / samples + size_t{37} * row + row / 64) % tokens;
        const auto times = [&](std::span<const float> factors, const Sizes& sizes) {
          Expected sum = dot(input(token), x_sizes[token], factors, sizes);
          for (double& tolerance : sum.tolerance) tolerance += gain_error * std::abs(sum.value);
          return sum;
        };
        Expected e = times(w, w_sizes);
        if (op_ == Op::kGated) e = gate(e, times(up, up_sizes));
        e.index = token * rows_ + row;
        if (op_ == Op::kAdd) {
          e.value += problem.addend[e.index];
          for (double& tolerance : e.tolerance)
            tolerance += 0x1p-21 * std::abs(problem.addend[e.index]);
        }
        problem.expected[row * samples + sample] = e;
      }
    });
    return problem;
  }

  std::unique_ptr<Matrix> load(Target& target, int tokens) const {
    Device& device = target.device();
    auto matrix = op_ == Op::kGated ? device.load_gated(parts_[0], parts_[1], {})
                                    : device.load_matrix(parts_);
    target.expect(matrix->rows() == rows_ && matrix->cols() == cols_,
                  "the matrix has another shape");
    device.reserve(tokens);
    return matrix;
  }

  std::unique_ptr<TestOperand> run(Target& target, const Matrix& matrix, Operand x,
                                   const Problem& problem,
                                   std::optional<Normed> normed = {}) const {
    target.begin(fmt::format("{}, {} tokens", name_, problem.tokens));
    const bool quantised = std::ranges::any_of(parts_, is_quantised, &HostMatrix::type);
    auto [kernel, precision] = target.promise().linear(problem.tokens, quantised);
    if (exact_) precision = target.promise().operands;
    std::unique_ptr<TestOperand> gated;
    if (op_ == Op::kGated) {
      gated = std::make_unique<TestOperand>(target, problem.tokens, rows_);
      if (normed)
        target.device().normed_gated_linear(*normed, matrix, *gated);
      else
        target.device().gated_linear(x, matrix, *gated);
      target.expect_close("outputs", gated->read(), rows_, problem.expected, precision);
    } else {
      const TestTensor out = op_ == Op::kAdd ? TestTensor(target, problem.addend, rows_)
                                             : TestTensor(target, problem.tokens, rows_);
      if (normed)
        target.device().normed_linear(*normed, matrix, out);
      else
        target.device().linear(x, matrix, out, op_ == Op::kAdd ? Write::kAdd : Write::kStore);
      target.expect_close("outputs", out.read(), rows_, problem.expected, precision);
    }
    target.expect_kernels("linear", {kernel});
    return gated;
  }

  int rows_ = 0;
  int cols_;
  Op op_;
  bool exact_ = false;
  Random random_;
  std::string name_;
  std::vector<RandomMatrix> matrices_;
  std::vector<HostMatrix> parts_;
};

TEST_CASE("linear: each kernel once" * doctest::test_suite("quick")) {
  for (const TypeTraits& traits : kTensorTypes)
    Product({{traits.type, 40}}, 256).check({1, 4, 5, 33});
  Product({{Q4_K, 130}, {Q6_K, 20}}, 1280, Op::kAdd).check({1, 3, 9, 17, 32, 65, 130, 257});
  Product({{Q4_K, 64}, {Q4_K, 64}}, 256, Op::kGated).check({2, 40});
  Product({{Q5_0, 32}, {Q8_0, 32}}, 96, Op::kGated).check({2, 40});
  Product({{Q4_K, 130}, {Q6_K, 20}}, 1280).check_normed({1, 2, 3, 5, 40});
  Product({{Q8_0, 64}, {Q8_0, 64}}, 576, Op::kGated).check_normed({1, 2, 3, 5, 40});
}

TEST_SUITE_BEGIN("linear");

TEST_CASE("linear: every type") {
  for (const TypeTraits& traits : kTensorTypes)
    Product({{traits.type, 139}}, 768).check({1, 3, 4, 7, 16, 32, 33, 129});
}

TEST_CASE("linear: int8 products add no error of their own") {
  for (const TypeTraits& traits : kTensorTypes)
    Product({{traits.type, 24}}, 4096).check_exactly({1, 9, 40});
}

TEST_CASE("linear: every count of tokens") {
  Product({{Q4_K, 150}}, 512).check(kTokenCounts);
  Product({{Q6_K, 129}}, 256).check(kTokenCounts);
  Product({{Q8_0, 77}}, 576).check(kTokenCounts);
  Product({{F16, 50}}, 96).check(kTokenCounts);
}

TEST_CASE("linear: awkward shapes") {
  for (const TypeTraits& traits : kTensorTypes)
    for (const int cols : {32, 96, 576, 896})
      if (cols % traits.block_weights == 0)
        Product({{traits.type, 13 + cols / 32}}, cols).check({1, 4, 17, 65});
  for (const int rows : {1, 7, 8, 9, 17, 127, 128, 257, 1001})
    Product({{Q4_K, rows}}, 256).check({1, 3, 9, 65});
  Product({{Q4_K, 24}}, 12288).check({1, 17, 65});
}

TEST_CASE("linear: float weights of any width, on the CPU") {
  for (const int cols : {1, 7, 100}) {
    Product({{F32, 5}, {BF16, 33}}, cols).check({1, 31}, Where::kCpu);
    Product({{F16, 43}, {F16, 43}}, cols, Op::kGated).check({1, 31}, Where::kCpu);
  }
}

TEST_CASE("linear: stacked parts") {
  Product({{Q4_K, 256}, {Q4_K, 64}, {Q6_K, 64}}, 512).check({1, 4, 8, 32, 33, 300});
  Product({{Q5_0, 192}, {Q5_0, 64}, {Q8_0, 64}}, 576).check({1, 17, 129});
  Product({{Q8_0, 5}, {BF16, 19}, {IQ4_XS, 131}, {Q2_K, 1}, {F32, 9}}, 256).check({1, 3, 9, 65});
}

TEST_CASE("linear: adding") {
  Product({{Q4_K, 131}}, 256, Op::kAdd).check(kTokenCounts);
  Product({{Q6_K, 40}}, 4096, Op::kAdd).check({1, 32, 64});
  Product({{BF16, 21}, {Q5_1, 70}}, 896, Op::kAdd).check({1, 9, 65});
}

TEST_CASE("linear: gated") {
  for (const TypeTraits& traits : kTensorTypes)
    Product({{traits.type, 96}, {traits.type, 96}}, 256, Op::kGated).check({1, 4, 17, 65});
  Product({{Q4_K, 160}, {Q4_K, 160}}, 256, Op::kGated).check(kTokenCounts);
}

TEST_CASE("linear: gate and up of different types") {
  Product({{Q4_K, 160}, {Q6_K, 160}}, 512, Op::kGated).check({1, 3, 9, 32, 33, 129});
  Product({{IQ4_XS, 32}, {Q5_K, 32}}, 256, Op::kGated).check({1, 17, 65});
  Product({{Q8_0, 96}, {F16, 96}}, 576, Op::kGated).check({1, 17, 65});
}

TEST_CASE("linear: outliers of 1e5") {
  constexpr int kCols = 512;
  for (const int tokens : {1, 4, 9, 70}) {
    Random random(tokens);
    std::vector<float> x = random.activations(tokens, kCols);
    for (int token = 0; token < tokens; token += 2)
      x[token * kCols + random.below(kCols)] = token % 4 == 0 ? 1e5F : -1e5F;
    std::vector<float> norm_weight = random.normals(kCols);
    norm_weight[77] = 1e5F;
    for (const TensorType type : {Q4_K, Q8_0, BF16}) {
      Product plain({{type, 70}}, kCols);
      Product gated({{type, 256}, {type, 256}}, kCols, Op::kGated);
      Product down({{type, 70}}, 256, Op::kAdd);
      for_each_target("outliers", [&](Target& target) {
        const TestTensor input(target, x, kCols);
        const Array weight(target, norm_weight);
        for (const bool normalise : {false, true}) {
          const TestOperand operand(target, tokens, kCols);
          if (normalise)
            target.device().rms_norm(input, {weight.data(), 1e-6F}, operand);
          else
            target.device().to_operand(input, operand);
          plain.check_on(target, operand);
          down.check_on(target, *gated.check_on(target, operand));
        }
      });
    }
  }
}

TEST_CASE("linear: with its norm") {
  for (const Outliers outliers : {Outliers::kNone, Outliers::kInInputs, Outliers::kInNorm})
    for (const int cols : {96, 576, 4096, 8192}) {
      const TensorType type = cols % 256 == 0 ? Q4_K : Q5_0;
      Product({{type, 70}, {Q8_0, 19}}, cols).check_normed({1, 2, 3, 5, 40}, outliers);
      Product({{type, 32}, {type, 32}}, cols, Op::kGated).check_normed({1, 2, 3, 5, 40}, outliers);
    }
  Product({{BF16, 50}}, 896).check_normed({1, 2, 3, 4, 5, 40});
  Product({{Q4_K, 32}, {Q6_K, 32}}, 512, Op::kGated).check_normed({1, 2, 3, 4, 5, 40});
  Product({{Q8_0, 5}, {BF16, 19}, {IQ4_XS, 131}, {Q2_K, 1}, {F32, 9}}, 256)
      .check_normed({1, 2, 3, 4, 5, 40});
}

TEST_CASE("linear: rows of zeros") {
  for (const int tokens : {1, 40}) {
    Product gated({{Q4_K, 32}, {Q4_K, 32}}, 256, Op::kGated);
    Product down({{Q8_0, 9}}, 32);
    for_each_target("zeros", [&](Target& target) {
      const TestTensor zeros(target, std::vector<float>(size_t{256} * tokens), 256);
      const TestOperand x(target, tokens, 256);
      target.device().to_operand(zeros, x);
      down.check_on(target, *gated.check_on(target, x));
    });
  }
}

TEST_CASE("linear: weights stay near their file's size") {
  Random random(1);
  for (const TypeTraits& traits : kTensorTypes) {
    const RandomMatrix matrix(random, traits.type, 256, 1024);
    const HostMatrix host = matrix.host();
    // Codebooks are expanded to 4 bits a weight.
    const bool expanded = traits.type == IQ2_XXS || traits.type == IQ3_S;
    const size_t limit =
        (expanded ? HostMatrix{IQ4_XS, host.rows, host.cols} : host).bytes() * 11 / 10;
    for_each_target(std::string(traits.name), [&](Target& target) {
      const size_t bytes = target.device().load_matrix({&host, 1})->bytes();
      target.expect(bytes <= limit,
                    fmt::format("{} bytes for {} in the file", bytes, host.bytes()));
    });
  }
}

TEST_CASE("linear: full size, on GPUs") {
  if (!has_gpu()) return;
  Product({{Q4_K, 4096}}, 4096).check({1, 3, 4, 32, 512, 2048}, Where::kGpus);
  Product({{Q6_K, 4096}}, 4096, Op::kAdd).check({1, 32, 512}, Where::kGpus);
  Product({{Q8_0, 4096}}, 4096).check({1, 512}, Where::kGpus);
  Product({{Q4_K, 4096}, {Q4_K, 4096}}, 4096, Op::kGated).check({1, 4, 32, 512}, Where::kGpus);
  Product({{BF16, 49153}}, 576).check({1, 40}, Where::kGpus);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::test
