// Hyper-connections, against their formulas in float64.
#include "kernels/hyper_connections/ops.h"

#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "tests/kernels/harness.h"
#include "tests/kernels/hyper_connections/some_rows.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

// Large enough to move the results.
constexpr float kNormEps = 0.01F;
constexpr float kGateEps = 0.003F;
constexpr double kGateError = 2e-5;  // f16 anywhere in the projection would be 20 times this.

struct Case {
  int rows = 0;
  int width = 0;
  bool fresh = false;
  int iterations = 20;
};

// Row 1 has outliers and row 2 is zero.
struct Inputs {
  explicit Inputs(Case shape) : shape(shape) {
    Random random(shape.rows + shape.width);
    const int flat = kStreams * shape.width;
    values = random.activations(shape.rows, flat);
    branch = random.activations(shape.rows, shape.width);
    gates.resize(static_cast<size_t>(shape.rows) * kGates);
    for (float& gate : gates) gate = random.between(0, 1);
    projection =
        random.normals(static_cast<size_t>(kGates) * flat, 1 / std::sqrt(static_cast<float>(flat)));
    base = random.normals(kGates, 2);
    norm = random.normals(shape.width);
    if (shape.rows > 2) {
      values[flat + random.below(flat)] = 1e5F;
      branch[shape.width + random.below(shape.width)] = -1e5F;
      std::fill_n(values.begin() + ptrdiff_t{2} * flat, flat, 0);
      std::fill_n(branch.begin() + ptrdiff_t{2} * shape.width, shape.width, 0);
    }
    if (shape.fresh)
      for (auto* unread : {&values, &gates})
        std::ranges::fill(*unread, std::numeric_limits<float>::quiet_NaN());
  }

  Case shape;
  std::vector<float> values, branch, gates, projection, base, norm;
  std::vector<float> scale = {0.9F, 1.3F, 1.7F};
};

double root_mean_square(const std::vector<double>& x) {
  double sum = 0;
  for (const double value : x) sum += value * value;
  return std::sqrt(sum / static_cast<double>(x.size()) + kNormEps);
}

// Divides each row of a 4 x 4 matrix by its sum, or each column.
void divide_by_sums(double* matrix, bool rows, double eps) {
  for (int line = 0; line < 4; ++line) {
    double sum = eps;
    for (int i = 0; i < 4; ++i) sum += matrix[rows ? 4 * line + i : 4 * i + line];
    for (int i = 0; i < 4; ++i) matrix[rows ? 4 * line + i : 4 * i + line] /= sum;
  }
}

struct Oracle {
  explicit Oracle(const Inputs& in) {
    for (int row = 0; row < in.shape.rows; ++row) {
      const std::vector<double> x = join(in, row);
      weigh(in, x, find_gates(in, x, row));
    }
  }

  std::vector<Expected> values, gates, merged, normed;

 private:
  std::vector<double> join(const Inputs& in, size_t row) {
    const size_t width = in.shape.width;
    const float* old = &in.gates[row * 24];
    std::vector<double> x;
    for (size_t t = 0; t < 4; ++t)
      for (size_t i = 0; i < width; ++i) {
        double sum = (in.shape.fresh ? 1.0 : old[4 + t]) * in.branch[row * width + i];
        double size = std::abs(sum);
        for (size_t s = 0; s < 4 && !in.shape.fresh; ++s) {
          const double term = double{old[8 + 4 * s + t]} * in.values[(row * 4 + s) * width + i];
          sum += term;
          size += std::abs(term);
        }
        x.push_back(sum);
        values.push_back({values.size(), sum, {5 * 0x1p-24 * size}});
      }
    return x;
  }

  std::array<double, 24> find_gates(const Inputs& in, const std::vector<double>& x, size_t row) {
    const double rms = root_mean_square(x);
    std::array<double, 24> m{};
    for (size_t j = 0; j < 24; ++j) {
      for (size_t i = 0; i < x.size(); ++i) m[j] += in.projection[j * x.size() + i] * x[i];
      m[j] = std::exp(m[j] / rms * in.scale[std::min<size_t>(j / 4, 2)] + in.base[j]);
    }
    for (size_t j = 0; j < 4; ++j) m[j] = m[j] / (1 + m[j]) + kGateEps;
    for (size_t j = 4; j < 8; ++j) m[j] = 2 * m[j] / (1 + m[j]);
    divide_by_sums(&m[8], true, 0);
    for (size_t j = 8; j < 24; ++j) m[j] += kGateEps;
    for (int i = 1; i < 2 * in.shape.iterations; ++i) divide_by_sums(&m[8], i % 2 == 0, kGateEps);
    for (size_t j = 4; j < 24; ++j) gates.push_back({row * 24 + j, m[j], {kGateError}});
    return m;
  }

  void weigh(const Inputs& in, const std::vector<double>& x, const std::array<double, 24>& pre) {
    const size_t width = in.shape.width;
    const size_t first = values.size() - x.size();
    std::vector<double> sum(width);
    std::vector<double> error(width);
    for (size_t i = 0; i < x.size(); ++i) {
      sum[i % width] += pre[i / width] * x[i];
      error[i % width] +=
          pre[i / width] * (kGateError * std::abs(x[i]) + values[first + i].tolerance[kF32]);
    }
    const double rms = root_mean_square(sum);
    for (size_t i = 0; i < width; ++i) {
      merged.push_back({merged.size(), sum[i], {error[i]}});
      const double y = in.norm[i] * sum[i] / rms;
      const double slack = std::abs(in.norm[i]) * error[i] / rms + kGateError * std::abs(y);
      normed.push_back({normed.size(), y, {slack, slack + 0x1p-11 * std::abs(y) + 0x1p-25}});
    }
  }
};

struct OnDevice {
  OnDevice(Target& target, const Inputs& in, int gates_weighed = kGates)
      : in(in),
        values(target, in.values, kStreams * in.shape.width),
        gates(target, in.gates, kGates),
        branch(target, in.branch, in.shape.width),
        projection(target, first_gates(in.projection, gates_weighed)),
        base(target, first_gates(in.base, gates_weighed)),
        scale(target, in.scale),
        norm(target, in.norm),
        out(target, in.shape.rows, in.shape.width) {
    target.device().reserve(in.shape.rows);
  }

  static std::vector<float> first_gates(std::vector<float> all, int count) {
    all.resize(all.size() / kGates * count);
    return all;
  }

  HyperConnections streams() const { return {values, gates, branch, in.shape.fresh}; }
  Mixer mixer() const {
    return {projection.data(), base.data(), scale.data(), kNormEps, kGateEps, in.shape.iterations};
  }
  void mix(Device& device) const {
    device.run(HcMixOp{streams(), mixer(), {norm.data(), kNormEps}, out});
  }

  const Inputs& in;
  TestTensor values, gates, branch;
  Array<float> projection, base, scale, norm;
  TestActivations out;
};

void check_mix(Case shape, Where where = Where::kEverywhere) {
  const Inputs in(shape);
  const Oracle oracle(in);
  const auto check = [&](Target& target) {
    const char* on_gpu = shape.rows <= 16 ? "streams/few" : "streams/many";
    if (target.promise().set == "hopper" && shape.width == 4096 && shape.rows >= 2048)
      on_gpu = "streams/cluster";
    const OnDevice mixed(target, in);
    mixed.mix(target.device());
    target.expect_kernels("streams", {target.promise().gpu ? on_gpu : "streams/cpu"});
    std::vector<float> gates = mixed.gates.read();
    for (int row = 0; row < shape.rows; ++row)
      std::fill_n(gates.begin() + ptrdiff_t{row} * kGates, kPostGates, 0);  // Not kept.
    const int flat = kStreams * shape.width;
    target.expect_close("streams", mixed.values.read(), flat, oracle.values, kF32);
    target.expect_close("gates", gates, kGates, oracle.gates, kF32);
    target.expect_close("normed", mixed.out.read(), shape.width, oracle.normed,
                        target.promise().activation_precision);

    const OnDevice last(target, in, kStreams);
    target.device().run(HcMergeOp{last.streams(), last.mixer(), last.branch});
    target.expect_close("merged", last.branch.read(), shape.width, oracle.merged, kF32);
  };
  for_each_target(fmt::format("{} x {}{}", shape.rows, shape.width, shape.fresh ? ", fresh" : ""),
                  check, where);
}

// All that a mix and a merge write. The gates that are not kept stay as they were.
std::vector<std::vector<float>> results_of(Target& target, const Inputs& in) {
  const OnDevice mixed(target, in);
  mixed.mix(target.device());
  const OnDevice last(target, in, kStreams);
  target.device().run(HcMergeOp{last.streams(), last.mixer(), last.branch});
  return {mixed.values.read(), mixed.gates.read(), mixed.out.read(), last.branch.read()};
}

// The phases share their arithmetic, so both must give the bits of one wide prefill.
void check_bits(Case shape, Where where = Where::kEverywhere) {
  const Inputs in(shape);
  const auto check = [&](Target& target) {
    const auto whole = results_of(target, in);
    for (const RowRange range : {RowRange{0, 1}, {shape.rows - 1, 1}, {1, 16}, {3, 34}}) {
      Inputs some = in;
      some.shape.rows = range.count;
      for (auto* rows : {&some.values, &some.gates, &some.branch})
        *rows = range.of(*rows, shape.rows);
      for (const Phase phase : kPhases) {
        target.set_phase(phase);
        const auto part = results_of(target, some);
        for (size_t i = 0; i < part.size(); ++i)
          target.expect(
              same_bits(part[i], range.of(whole[i], shape.rows)),
              fmt::format("result {} of {} rows from {} differs", i, range.count, range.first));
      }
    }
  };
  for_each_target(fmt::format("{} x {}", shape.rows, shape.width), check, where);
}

}  // namespace

TEST_CASE("residual streams are mixed" * doctest::test_suite("quick")) {
  check_mix({3, 132});
  check_mix({19, 132});
}

TEST_SUITE("streams") {
  TEST_CASE("a mix matches float64 at every edge of its tiles") {
    for (const int width : {4, 128, 200, 4096, 7168})
      for (const int rows : {1, 16, 17, 39}) check_mix({rows, width});
    for (const int rows : {301, 2051}) check_mix({rows, 4096}, Where::kGpus);
  }

  TEST_CASE("a mix gives a row the same bits at any width and offset") {
    for (const int width : {200, 4096, 7168}) check_bits({41, width});
    if (has_gpu()) check_bits({2051, 4096}, Where::kGpus);
  }

  TEST_CASE("fresh streams are copies of the branch") {
    for (const int rows : {1, 5, 37}) check_mix({.rows = rows, .width = 260, .fresh = true});
    check_mix({.rows = 2048, .width = 4096, .fresh = true}, Where::kGpus);
  }

  TEST_CASE("Sinkhorn stops where it is told to") {
    for (const int iterations : {1, 2}) check_mix({5, 64, false, iterations});
  }

  TEST_CASE("a mix of more tokens than the scratch holds partial sums for") {
    if (has_gpu()) check_mix({.rows = (1 << 18) + 21, .width = 4, .iterations = 1}, Where::kGpus);
  }

  TEST_CASE("replayed mixes give the bits of eager ones") {
    for (const int rows : {1, 32}) {
      const Inputs in({rows, 4096});
      for_each_target(fmt::format("{} rows", rows), [&](Target& target) {
        Device& device = target.device();
        target.set_phase(Phase::kDecode);
        const OnDevice eager(target, in);
        const OnDevice replayed(target, in);
        for (int i = 0; i < 6; ++i) eager.mix(device);
        for (int i = 0; i < 3; ++i)
          device.replay(rows, [&] {
            replayed.mix(device);
            replayed.mix(device);
          });
        target.expect(same_bits(eager.values.read(), replayed.values.read()) &&
                          same_bits(eager.gates.read(), replayed.gates.read()) &&
                          same_bits(eager.out.read(), replayed.out.read()),
                      "the replayed mixes differ");
      });
    }
  }
}

}  // namespace tessera::test
