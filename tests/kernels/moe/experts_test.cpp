#include "kernels/moe/ops.h"

#include <doctest/doctest.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

using enum TensorType;

constexpr float kNormEps = 1e-3F;

struct HostRoutes {
  std::vector<int32_t> experts;
  std::vector<float> weights;
};

std::vector<float> decoded(const HostMatrix& matrix) {
  const size_t cols = matrix.cols;
  std::vector<float> values(matrix.rows * cols);
  for (int row = 0; row < matrix.rows; ++row) decode_row(matrix, row, &values[row * cols]);
  return values;
}

std::vector<double> times(const std::vector<float>& matrix, const std::vector<double>& x) {
  std::vector<double> y(matrix.size() / x.size());
  for (size_t i = 0; i < y.size(); ++i)
    y[i] = std::transform_reduce(x.begin(), x.end(), &matrix[i * x.size()], 0.0);
  return y;
}

template <class T>
double mean_square(std::span<const T> x) {
  return std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / static_cast<double>(x.size());
}

double activated(double gate, double up, Activation activation) {
  gate = std::min<double>(gate, activation.limit);
  up = std::clamp<double>(up, -activation.limit, activation.limit);
  if (activation.curve == Activation::Curve::kSilu) return gate / (1 + std::exp(-gate)) * up;
  return gate / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (gate + 0.044715 * std::pow(gate, 3)))) *
         up;
}

enum class Form : uint8_t { kUsual, kBiased, kUngated };

enum class Spread : uint8_t {
  kEven,
  kSteps,      // Expert e has about e times as many pairs as expert 1, so expert 0 has none.
  kOneExpert,  // Every row names it `top_k` times.
};

struct Case {
  int rows;
  Spread spread = Spread::kEven;
  Write write = Write::kStore;
  bool normed = false;  // Whether the op has the norm to do.
  float outlier = 0;
};

// One layer's experts, and their oracle.
class Layer {
 public:
  Layer(ExpertShape shape, std::array<TensorType, 3> types, Activation activation = {},
        Form form = Form::kUsual)
      : shape_(shape),
        types_(types),
        activation_(activation),
        form_(form),
        random_(shape.intermediate_size + shape.count) {
    matrices_.reserve(size_t{3} * shape.count);
    const auto add = [&](int part, int rows, int cols) {
      const HostMatrix host = matrices_.emplace_back(random_, types[part], rows, cols).host();
      values_.push_back(decoded(host));
      return host;
    };
    const int rows = shape.intermediate_size / (form == Form::kUngated ? 2 : 1);
    if (form == Form::kBiased) biases_ = random_.normals(shape.count * shape.biases_each());
    for (int e = 0; e < shape.count; ++e)
      experts_.push_back({add(0, rows, shape.hidden_size), add(1, rows, shape.hidden_size),
                          add(2, shape.hidden_size, shape.intermediate_size),
                          biases_.empty() ? nullptr : &biases_[e * shape.biases_each()]});
    for (int col = 0; col < shape.hidden_size; ++col) norm_.push_back(random_.between(0.5F, 1.5F));
  }

  std::string name() const {
    return fmt::format("{} of {} experts, {} x {}, {} {} {}", shape_.top_k, shape_.count,
                       shape_.intermediate_size, shape_.hidden_size, traits_of(types_[0]).name,
                       traits_of(types_[1]).name, traits_of(types_[2]).name);
  }

  std::unique_ptr<Experts> load(Target& target, int rows) const {
    auto loaded = target.device().load_experts(experts_, shape_.top_k, activation_);
    target.device().reserve(rows);
    return loaded;
  }

  void check(const std::vector<Case>& cases, Where where = Where::kEverywhere) {
    std::vector<Problem> problems;
    problems.reserve(cases.size());
    for (const Case& setup : cases) problems.push_back(pose(setup));
    const auto test = [&](Target& target) {
      const auto experts = load(target, std::ranges::max(cases, {}, &Case::rows).rows);
      for (const Problem& problem : problems)
        for (const Phase phase : target.gemm_phases()) run(target, *experts, problem, phase);
    };
    for_each_target(name(), test, where);
  }

 private:
  struct Problem {
    Case setup;
    std::vector<float> x, before;
    HostRoutes routes;
    std::vector<Expected> expected;
  };

  int draw_expert(Spread spread) {
    if (spread == Spread::kOneExpert) return shape_.count - 1;
    if (spread == Spread::kEven) return random_.below(shape_.count);
    return 1 + std::max(random_.below(shape_.count - 1), random_.below(shape_.count - 1));
  }

  Problem pose(const Case& setup) {
    Problem problem{setup, random_.activations(setup.rows, shape_.hidden_size)};
    problem.before = random_.normals(problem.x.size(), setup.write == Write::kAdd ? 0.1F : 0);
    problem.expected.resize(problem.x.size());
    if (setup.outlier != 0) problem.x[5] = setup.outlier;
    for (int pair = 0; pair < setup.rows * shape_.top_k; ++pair) {
      problem.routes.experts.push_back(draw_expert(setup.spread));
      problem.routes.weights.push_back(random_.between(0.25F, 1));
    }
    parallel_for(setup.rows, [&](int row) { solve(problem, row); });
    return problem;
  }

  double hidden_value(const std::vector<double>& gate, const std::vector<double>& up,
                      const float* biases, size_t i) const {
    if (form_ == Form::kUsual) return activated(gate[i], up[i], activation_);
    if (form_ == Form::kUngated)
      return std::pow(std::max(i < gate.size() ? gate[i] : up[i - gate.size()], 0.0), 2);
    const double limit = activation_.limit, g = std::min(gate[i] + biases[i], limit);
    return g / (1 + std::exp(-1.702 * g)) *
           (std::clamp(up[i] + biases[up.size() + i], -limit, limit) + 1);
  }

  // Errors are independent, and in proportion to what a result would be if the hidden values had
  // random signs: about three roundings' worth, of which seven standard deviations are allowed.
  void solve(Problem& problem, size_t row) const {
    const size_t width = shape_.hidden_size;
    const size_t hidden = shape_.intermediate_size;
    std::vector<double> x(&problem.x[row * width], &problem.x[row * width] + width);
    if (problem.setup.normed) {
      const double gain = 1 / std::sqrt(mean_square<double>(x) + kNormEps);
      for (size_t i = 0; i < width; ++i) x[i] *= gain * norm_[i];
    }
    std::vector<double> sums(width);
    std::vector<double> squares(width);
    for (size_t pair = row * shape_.top_k; pair < (row + 1) * shape_.top_k; ++pair) {
      const std::vector<float>* parts = &values_[size_t{3} * problem.routes.experts[pair]];
      const double weight = problem.routes.weights[pair];
      double same = 0;  // An expert that is named twice makes the same errors twice.
      for (size_t other = row * shape_.top_k; other < (row + 1) * shape_.top_k; ++other)
        if (problem.routes.experts[other] == problem.routes.experts[pair])
          same += problem.routes.weights[other];
      const std::vector<double> gate = times(parts[0], x);
      const std::vector<double> up = times(parts[1], x);
      std::vector<double> h(hidden);
      const float* biases = experts_[problem.routes.experts[pair]].biases;
      for (size_t i = 0; i < hidden; ++i) h[i] = hidden_value(gate, up, biases, i);
      const double size =
          mean_square<double>(h) + mean_square<double>(gate) * mean_square<double>(up) / 4;
      const std::vector<double> y = times(parts[2], h);
      for (size_t i = 0; i < width; ++i) {
        sums[i] += weight * (y[i] + (biases != nullptr ? biases[2 * hidden + i] : 0));
        squares[i] += weight * same * size * shape_.intermediate_size *
                      mean_square(std::span(parts[2]).subspan(i * hidden, hidden));
      }
    }
    for (size_t i = 0; i < width; ++i) {
      const size_t index = row * width + i;
      const double size = std::sqrt(squares[i]);
      const double added = 0x1p-21 * std::abs(problem.before[index]);
      problem.expected[index] = {index,
                                 problem.before[index] + sums[i],
                                 {2e-5 * size + added, 8e-3 * size + added, 0.1 * size + added}};
    }
  }

  static bool is_nvidia(const Promise& promise) {
    return promise.set == "hopper" || promise.set == "ampere";
  }

  bool is_pairwise(const Target& target, int rows) const {
    if (!target.promise().gpu || target.phase() == Phase::kPrefill) return false;
    if (!is_nvidia(target.promise())) return types_[0] == types_[1];
    return shape_.top_k <= 12 && (rows == 1 || rows * shape_.top_k <= shape_.count / 2);
  }

  bool suits_gemv(int rows) const {
    return rows * shape_.top_k <= 4 * shape_.count &&
           std::max(shape_.hidden_size, shape_.intermediate_size) <= 4096;
  }

  // Returns the precision of the kernels that should have run.
  Precision expect_kernels(Target& target, int rows) const {
    const Promise& promise = target.promise();
    if (is_pairwise(target, rows)) {
      target.expect_kernels("experts", {is_nvidia(promise)        ? "experts/pairwise-mma"
                                        : promise.set == "scalar" ? "experts/pairwise-scalar"
                                                                  : "experts/pairwise-dot"});
      return kF16;
    }
    Kernel gemm = promise.gemm(Phase::kPrefill, rows, std::ranges::any_of(types_, is_quantised));
    if (is_nvidia(promise) && target.phase() == Phase::kDecode) gemm = {"gemm/f16-mma", kF16};
    if (promise.set == "hopper")
      gemm.name = target.phase() == Phase::kDecode && suits_gemv(rows) ? "gemm/grouped-gemv"
                                                                       : "gemm/grouped-wgmma";
    const Trace trace = target.device().take_trace();
    const std::set<std::string> kernels{promise.gpu ? "experts/grouped" : "experts/in-turn",
                                        gemm.name};
    target.expect(trace.kernels == kernels, fmt::format("ran {}", trace.kernels));
    target.expect(trace.downloads == 0 && trace.waits == 0, "the host took part");
    return gemm.precision;
  }

  void run(Target& target, const Experts& experts, const Problem& problem, Phase phase) const {
    const Case& setup = problem.setup;
    const TestTensor x(target, problem.x, shape_.hidden_size);
    const TestActivations workspace(target, setup.rows, shape_.hidden_size);
    const Array<float> norm(target, norm_);
    const Array<int32_t> chosen(target, problem.routes.experts);
    const Array<float> weights(target, problem.routes.weights);
    if (!setup.normed) target.device().run(ToActivationsOp{x, workspace});
    const Normed input = setup.normed ? Normed{x, {norm.data(), kNormEps}, workspace}
                                      : Normed{.workspace = workspace};

    std::array<std::vector<float>, 2> results;
    for (std::vector<float>& result : results) {
      const TestTensor out(target, setup.rows, shape_.hidden_size);
      if (setup.write == Write::kAdd) out.write(problem.before);
      target.begin(fmt::format("{}, {} rows in {}", name(), setup.rows, name_of(phase)));
      target.set_phase(phase);
      target.device().run(MoeExpertsOp{input,
                                       experts,
                                       {chosen.data(), weights.data(), setup.rows, shape_.top_k},
                                       out,
                                       setup.write});
      const Precision precision = expect_kernels(target, setup.rows);
      result = out.read();
      target.expect_close("the mixture", result, shape_.hidden_size, problem.expected, precision);
    }
    target.expect(same_bits(results[0], results[1]), "a second run gave other bits");
  }

  ExpertShape shape_;
  std::array<TensorType, 3> types_;
  Activation activation_;
  Form form_;
  Random random_;
  std::vector<RandomMatrix> matrices_;
  std::vector<HostExpert> experts_;
  std::vector<std::vector<float>> values_;
  std::vector<float> norm_, biases_;
};

TEST_CASE("experts of every type match float64" * doctest::test_suite("experts")) {
  for (const TypeTraits& traits : kTensorTypes) {
    if (traits.type == I32) continue;
    // Where the type allows it, rows end within a slab and within a tile.
    const int size = traits.block_weights == 256 ? 256 : traits.block_weights == 64 ? 320 : 160;
    Layer({4, 2, size, size}, {traits.type, traits.type, traits.type})
        .check({{1}, {2, Spread::kEven, Write::kAdd}, {9}, {100, Spread::kSteps}});
  }
}

TEST_CASE("experts of published widths match float64" * doctest::test_suite("experts")) {
  const std::vector<Case> cases{{1, Spread::kEven, Write::kAdd, true},
                                {2, Spread::kEven, Write::kStore, true},
                                {33, Spread::kSteps, Write::kAdd, true}};
  Layer({16, 4, 128, 64}, {Q8_0, Q8_0, Q8_0}).check(cases);
  Layer({8, 3, 128, 32}, {F16, F16, F16}).check(cases);
  Layer({512, 10, 64, 32}, {Q4_0, Q4_0, Q4_0}).check(cases);
  Layer({64, 20, 64, 32}, {Q4_0, Q4_0, Q4_0}).check(cases);
  Layer({24, 8, 2048, 768}, {Q4_K, Q4_K, Q6_K}).check(cases, Where::kGpus);
  Layer({12, 10, 2560, 640}, {Q2_0, Q2_0, Q2_0}).check(cases, Where::kGpus);
  Layer({6, 3, 2816, 704}, {Q4_K, Q4_K, Q5_1}).check(cases, Where::kGpus);
  Layer({4, 2, 4096, 2048}, {IQ2_XXS, IQ2_XXS, Q2_K}).check(cases, Where::kGpus);
}

// Each block then has several strips, as it has for one row on a small card.
TEST_CASE("a few rows of many experts match float64" * doctest::test_suite("experts")) {
  Layer({96, 8, 2048, 256}, {Q4_K, Q4_K, Q6_K})
      .check({{3, Spread::kEven, Write::kAdd, true}, {9, Spread::kEven, Write::kAdd, true}},
             Where::kGpus);
}

TEST_CASE("experts may have any share of the rows" * doctest::test_suite("experts")) {
  Layer layer({24, 4, 256, 96}, {Q4_K, Q4_K, Q8_0});
  layer.check({{1, Spread::kOneExpert},
               {3, Spread::kOneExpert},
               {70, Spread::kOneExpert},
               {200, Spread::kSteps},
               {480, Spread::kSteps}});
  layer.check({{300, Spread::kOneExpert}, {4100, Spread::kSteps}}, Where::kGpus);
}

TEST_CASE("experts take every activation, and two types" * doctest::test_suite("experts")) {
  const std::vector<Case> cases{{1, Spread::kEven, Write::kStore, true},
                                {20, Spread::kEven, Write::kAdd, true}};
  for (const Activation activation : {Activation{Activation::Curve::kGelu}, {.limit = 0.5F}}) {
    Layer({4, 2, 256, 96}, {F16, F16, F16}, activation).check(cases);
    Layer({4, 2, 256, 96}, {Q4_K, Q5_0, Q8_0}, activation).check(cases);
  }
}

TEST_CASE("experts may have biases, or no gate" * doctest::test_suite("experts")) {
  const std::vector<Case> cases{{1, Spread::kEven, Write::kStore, true},
                                {3, Spread::kEven, Write::kAdd, true},
                                {20, Spread::kEven, Write::kAdd, true},
                                {300, Spread::kSteps, Write::kStore, true}};
  Layer({16, 2, 256, 96}, {MXFP4, MXFP4, MXFP4}, {.limit = 1.5F}, Form::kBiased).check(cases);
  Layer({4, 2, 256, 96}, {Q4_K, Q5_0, Q8_0}, {.limit = 7}, Form::kBiased).check(cases);
  Layer({16, 2, 256, 96}, {Q4_K, Q4_K, Q8_0}, {}, Form::kUngated).check(cases);
  Layer({4, 2, 256, 32}, {F16, F16, F16}, {}, Form::kUngated).check(cases);
  const std::vector few(cases.begin(), cases.end() - 1);
  Layer({5, 4, 2880, 2880}, {MXFP4, MXFP4, MXFP4}, {.limit = 7}, Form::kBiased)
      .check(few, Where::kGpus);
  Layer({8, 6, 2688, 1856}, {Q4_0, Q4_0, Q8_0}, {}, Form::kUngated).check(few, Where::kGpus);
}

TEST_CASE("an outlier overflows no expert" * doctest::test_suite("experts")) {
  Layer({4, 2, 256, 64}, {F16, F16, F16})
      .check({{.rows = 1, .outlier = 1e5F}, {.rows = 20, .outlier = 1e5F}});
}

TEST_CASE("a small MoE" * doctest::test_suite("quick")) {
  Layer({4, 2, 256, 96}, {Q4_K, Q4_K, Q8_0}).check({{1}, {17}, {100}});
}

TEST_CASE("MoeOp equals routing and then experts" * doctest::test_suite("experts")) {
  constexpr ExpertShape kShape{24, 4, 256, 64};
  const Layer layer(kShape, {Q4_K, Q4_K, Q8_0});
  for_each_target(layer.name(), [&](Target& target) {
    Random random(1);
    Device& device = target.device();
    const RandomMatrix stored(random, F16, kShape.count, kShape.hidden_size);
    const auto matrix = device.load_matrix(std::array{stored.host()});
    const auto experts = layer.load(target, 70);
    const Router router{.matrix = matrix.get()};
    const Array<float> norms(target, random.normals(size_t{2} * kShape.hidden_size));
    for (const int rows : {1, 3, 32, 70}) {
      for (const bool shared : {true, false}) {
        const size_t size = static_cast<size_t>(rows) * kShape.hidden_size;
        const TestTensor x(target, rows, kShape.hidden_size);
        const TestActivations workspace(target, rows, kShape.hidden_size);
        const TestActivations other_workspace(target, rows, kShape.hidden_size);
        const Normed input{x, {norms.data(), kNormEps}, workspace};
        const Normed for_router =
            shared ? input
                   : Normed{x, {norms.data() + kShape.hidden_size, kNormEps}, other_workspace};
        const Array<int32_t> chosen(target, static_cast<size_t>(rows) * kShape.top_k);
        const Array<float> weights(target, static_cast<size_t>(rows) * kShape.top_k);
        const Routes routes{chosen.data(), weights.data(), rows, kShape.top_k};

        // The second replay runs the first one's graph on rows that choose other experts.
        for (int replay = 0; replay < 2; ++replay) {
          target.begin(fmt::format("{} rows, replay {}", rows, replay));
          target.set_phase(Phase::kDecode);
          const std::vector<float> values = random.normals(size);
          x.write(values);
          device.run(MoeRouteOp{for_router, router, routes});
          device.run(MoeExpertsOp{input, *experts, routes, x, Write::kAdd});
          const std::vector<float> separately = x.read();

          x.write(values);
          device.replay(2 * rows + (shared ? 1 : 0), [&] {
            device.run(MoeOp{for_router, router, input, *experts, x, Write::kAdd});
          });
          target.expect(same_bits(x.read(), separately), "one op differs from the two");
        }
      }
    }
  });
}

TEST_CASE("experts that differ, or are too many, are refused" * doctest::test_suite("experts")) {
  const HostMatrix half{F16, 32, 32};
  const HostExpert expert{half, half, half};
  CHECK_THROWS_WITH(shape_of(std::vector(4, expert), 5), doctest::Contains("5 of 4"));
  CHECK_THROWS_WITH(shape_of(std::vector(513, expert), 2), doctest::Contains("512"));
  CHECK_THROWS_WITH(shape_of(std::vector{expert, {half, half, {Q8_0, 32, 32}}}, 1),
                    doctest::Contains("differ"));
}

}  // namespace
}  // namespace tessera::test
