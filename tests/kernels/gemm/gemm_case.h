// A GEMM with random weights, and its float64 oracle.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <optional>

#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test::gemms {

inline constexpr size_t kGroup = 32;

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
inline Expected dot(std::span<const float> x, const Sizes& x_sizes, std::span<const float> w,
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

inline Expected gate(Activation activation, const Expected& g, const Expected& up) {
  const double limit = activation.limit;
  const double x = std::min(g.value, limit);
  const double y = std::clamp(up.value, -limit, limit);
  const double curve =
      activation.curve == Activation::Curve::kSilu
          ? x / (1 + std::exp(-x))
          : x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
  const double slope = activation.curve == Activation::Curve::kSilu ? 1.1 : 1.13;  // At most.
  Expected result{.value = curve * y};
  for (const Precision p : {kF32, kF16, kInt8})
    result.tolerance[p] = slope * g.tolerance[p] * (std::abs(y) + up.tolerance[p]) +
                          std::abs(curve) * up.tolerance[p] +
                          (p == kF32 ? 0x1p-20 : 0x1p-10) * std::abs(result.value);
  return result;
}

inline constexpr float kNormEps = 1e-3F;  // Enough to matter in the smallest rows.

inline std::vector<float> normalised(std::vector<float> x, const std::vector<float>& weight) {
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

class Gemm {
 public:
  Gemm(const std::vector<Part>& parts, int cols, Op op = Op::kStore)
      : cols_(cols), op_(op), random_(cols + parts[0].rows) {
    name_ = std::array{"GEMM", "GEMM, adding,", "gated GEMM"}[static_cast<size_t>(op)];
    matrices_.reserve(parts.size());
    for (const Part& part : parts) {
      parts_.push_back(matrices_.emplace_back(random_, part.type, part.rows, cols).host());
      rows_ = op == Op::kGated ? part.rows : rows_ + part.rows;
      name_ += fmt::format(" {}[{} x {}]", traits_of(part.type).name, part.rows, cols);
    }
  }

  Gemm& with(Activation activation) {
    activation_ = activation;
    name_ += fmt::format(", {} limited to {}",
                         activation.curve == Activation::Curve::kGelu ? "GELU" : "SiLU",
                         activation.limit);
    return *this;
  }

  Gemm& precisely() {
    for (HostMatrix& part : parts_) part.precise = true;
    name_ += ", precise";
    return *this;
  }

  // The output stops short of the matrix's last rows.
  Gemm& only_first(int rows) {
    skipped_rows_ = rows_ - rows;
    rows_ = rows;
    name_ += fmt::format(", only the first {} rows", rows);
    return *this;
  }

  // Makes the one part block-diagonal.
  Gemm& in_blocks(int blocks) {
    blocks_ = blocks;
    cols_ *= blocks;
    name_ += fmt::format(" in {} blocks", blocks);
    return *this;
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
            const TestActivations activations(target, problem.tokens, cols_);
            target.device().run(ToActivationsOp{x, activations});
            run(target, *matrix, activations, problem);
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

  // With the RMSNorm deferred to the GEMM.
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
        const TestActivations workspace(target, problem.tokens, cols_);
        run(target, *matrix, workspace, problem,
            Normed{x, {norm_weight.data(), kNormEps}, workspace});
        target.expect(same_bits(x.read(), problem.x), "the input was overwritten");
      }
    });
  }

  // With a sandwich norm's residual add deferred to the GEMM too, which must also write it.
  void check_summed(std::initializer_list<int> token_counts) {
    constexpr float kScale = 0.75F;
    name_ = "summed and normed " + name_;
    const std::vector<float> weight = random_.normals(cols_);
    const std::vector<float> branch_weight = random_.normals(cols_);
    for (const int tokens : token_counts) {
      const std::vector<float> stream = random_.activations(tokens, cols_);
      const std::vector<float> branch = random_.activations(tokens, cols_);
      std::vector<float> x = normalised(branch, branch_weight);
      std::vector<Expected> sums;
      for (size_t i = 0; i < x.size(); ++i) {
        const double tolerance = 0x1p-19 * (std::abs(stream[i]) + std::abs(x[i]));
        x[i] = kScale * (stream[i] + x[i]);
        sums.push_back({i, x[i], {tolerance}});
      }
      const Problem problem = solve(normalised(x, weight));
      for_each_target(name_, [&](Target& target) {
        const Array own(target, weight);
        const Array of_branch(target, branch_weight);
        const TestTensor first(target, stream, cols_);
        const TestTensor second(target, branch, cols_);
        const TestTensor sum(target, tokens, cols_);
        const TestActivations workspace(target, tokens, cols_);
        const Residual from{first, second, {of_branch.data(), kNormEps}, kScale};
        run(target, *load(target, tokens), workspace, problem,
            Normed{sum, {own.data(), kNormEps}, workspace, from});
        target.expect_close("sums", sum.read(), cols_, sums, kF32);
        target.expect(same_bits(first.read(), stream) && same_bits(second.read(), branch),
                      "an input was overwritten");
      });
    }
  }

  // On what an earlier op left in `x`. Returns the result of a gated GEMM.
  std::unique_ptr<TestActivations> check_on(Target& target, const TestActivations& x) {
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
    decode_row(*part, row, &values[static_cast<size_t>(row / (part->rows / blocks_)) * part->cols]);
    return values;
  }

  // A large GEMM is sampled: in each of its columns, a few tokens from all over the batch.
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
        if (op_ == Op::kGated) e = gate(activation_, e, times(up, up_sizes));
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
    auto matrix = op_ == Op::kGated ? device.load_gated(parts_[0], parts_[1], activation_)
                  : blocks_ > 1     ? device.load_diagonal(parts_[0], blocks_)
                                    : device.load_matrix(parts_);
    target.expect(matrix->rows() == rows_ + skipped_rows_ && matrix->cols() * blocks_ == cols_,
                  "the matrix has another shape");
    device.reserve(tokens);
    return matrix;
  }

  std::unique_ptr<TestActivations> run(Target& target, const Matrix& matrix, Activations x,
                                       const Problem& problem,
                                       std::optional<Normed> normed = {}) const {
    std::unique_ptr<TestActivations> gated;
    for (const Phase phase : target.gemm_phases()) {
      target.begin(fmt::format("{}, {} tokens in {}", name_, problem.tokens, name_of(phase)));
      target.set_phase(phase);
      gated = run_once(target, matrix, x, problem, normed);
    }
    return gated;
  }

  std::unique_ptr<TestActivations> run_once(Target& target, const Matrix& matrix, Activations x,
                                            const Problem& problem,
                                            std::optional<Normed> normed) const {
    const bool quantised = std::ranges::any_of(parts_, is_quantised, &HostMatrix::type);
    const bool precise = target.promise().gpu && parts_[0].precise;
    auto [kernel, precision, if_large] =
        target.promise().gemm(target.phase(), problem.tokens, quantised && !precise);
    if (exact_) precision = target.promise().activation_precision;
    std::unique_ptr<TestActivations> gated;
    if (op_ == Op::kGated) {
      gated = std::make_unique<TestActivations>(target, problem.tokens, rows_);
      if (normed)
        target.device().run(NormGatedGemmOp{*normed, matrix, *gated});
      else
        target.device().run(GatedGemmOp{x, matrix, *gated});
      target.expect_close("outputs", gated->read(), rows_, problem.expected, precision);
    } else {
      const TestTensor out = op_ == Op::kAdd ? TestTensor(target, problem.addend, rows_)
                                             : TestTensor(target, problem.tokens, rows_);
      if (normed)
        target.device().run(NormGemmOp{*normed, matrix, out});
      else
        target.device().run(GemmOp{x, matrix, out, op_ == Op::kAdd ? Write::kAdd : Write::kStore});
      target.expect_close("outputs", out.read(), rows_, problem.expected, precision);
    }
    const bool large = 2 * problem.tokens * cols_ >= 48 << 10 || rows_ >= 8192;
    if (if_large.empty() || problem.tokens == 1 || !large) {
      target.expect_kernels("gemm", {kernel});
    } else {
      const std::set<std::string> ran = target.device().take_trace().kernels;
      target.expect(ran.contains(kernel) != ran.contains(if_large), "another kernel ran");
    }
    return gated;
  }

  int rows_ = 0;
  int skipped_rows_ = 0;
  int cols_;
  Op op_;
  int blocks_ = 1;
  Activation activation_;
  bool exact_ = false;
  Random random_;
  std::string name_;
  std::vector<RandomMatrix> matrices_;
  std::vector<HostMatrix> parts_;
};

}  // namespace tessera::test::gemms
