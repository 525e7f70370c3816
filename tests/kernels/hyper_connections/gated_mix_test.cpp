// Gated hyper-connections, against their formulas in float64.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include "kernels/hyper_connections/gated_ops.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/hyper_connections/gated_inputs.h"
#include "tests/kernels/hyper_connections/some_rows.h"

namespace tessera::test::gated {
namespace {

using enum TensorType;

constexpr int kMaxDecodeRows = 1024;

struct DeviceStreams {
  DeviceStreams(Target& target, const HostStreams& in)
      : values(target, in.values, 4 * in.width),
        gates(target, in.gates, 4),
        branch(target, in.branch, in.width),
        all{values, gates, branch, in.fresh} {}

  TestTensor values, gates, branch;
  HyperConnections all;
};

struct Case {
  int rows = 0;
  int width = 0;
  int rank = 0;
  TensorType type = BF16;
  TensorType inject_type = BF16;
  bool fresh = false;
};

class Decoded {
 public:
  explicit Decoded(const HostMatrix& matrix)
      : cols_(matrix.cols), weights_(cols_ * static_cast<size_t>(matrix.rows)) {
    for (int row = 0; row < matrix.rows; ++row) decode_row(matrix, row, &weights_[row * cols_]);
  }

  Doubles times(const Doubles& x) const {
    Doubles y(weights_.size() / cols_);
    for (size_t row = 0; row < y.size(); ++row)
      y[row] = std::inner_product(x.begin(), x.end(), &weights_[row * cols_], 0.0);
    return y;
  }

 private:
  size_t cols_;
  std::vector<float> weights_;
};

struct MixInputs {
  explicit MixInputs(Case shape) : shape(shape) {}

  Case shape;
  Random random{static_cast<uint64_t>(shape.rows + shape.width)};
  HostStreams streams{random, shape.rows, shape.width, shape.fresh};
  std::vector<float> norm = random.normals(size_t{4} * shape.width);
  RandomMatrix down{random, shape.type, shape.rank, 4 * shape.width};
  RandomMatrix inject{random, shape.inject_type, 4, 4 * shape.width};
  RandomMatrix up{random, shape.type, 4 * shape.width, shape.rank};
};

// Of many rows it takes a sample, which still meets every place in a tile.
struct MixOracle {
  explicit MixOracle(const MixInputs& in)
      : in_(in), down_(in.down.host()), inject_(in.inject.host()), up_(in.up.host()) {
    const int rows = in.shape.rows;
    for (int row = 0; row < rows; ++row)
      if (rows < 300 || row < 3 || row % 17 == 0 || row == rows - 1) add(row);
  }

  std::vector<Expected> values, gates, result;

 private:
  // In a gate, for each Precision. A wrong weight or stream moves most of them by 0.1 or more.
  static constexpr std::array kGateErrors = {2e-5, 3e-3, 4e-2};

  void add(size_t row) {
    Doubles sizes;
    const Doubles x = in_.streams.joined(row, sizes);
    for (size_t i = 0; i < x.size(); ++i)
      values.push_back({row * x.size() + i, x[i], {0x1p-23 * sizes[i]}});
    const Doubles n = normed(x, in_.norm);
    const Doubles inject = inject_.times(n);
    for (size_t s = 0; s < 4; ++s)
      gates.push_back({4 * row + s, 2 * sigmoid(inject[s] / 4), kGateErrors});
    Doubles low = down_.times(n);
    for (double& value : low) value = value / 4 * sigmoid(value / 4);
    const Doubles logits = up_.times(low);
    const size_t width = in_.shape.width;
    for (size_t col = 0; col < width; ++col) {
      Expected& mean = result.emplace_back(Expected{row * width + col, 0, {1e-6, 1e-6, 1e-6}});
      for (size_t i = col; i < n.size(); i += width) {
        mean.value += sigmoid(logits[i]) * n[i] / 4;
        for (size_t p = 0; p < 3; ++p) mean.tolerance[p] += kGateErrors[p] * std::abs(n[i]) / 4;
      }
    }
  }

  const MixInputs& in_;
  Decoded down_, inject_, up_;
};

struct DeviceMix {
  DeviceMix(Target& target, const MixInputs& in, size_t down_parts = 2)
      : device(target.device()),
        streams(target, in.streams),
        norm(target, in.norm),
        down(target.device().load_matrix(
            std::span<const HostMatrix>(std::array{in.down.host(), in.inject.host()})
                .first(down_parts))),
        up(target.device().load_matrix(std::array{in.up.host()})),
        workspace(target, device.workspace_bytes(
                              GatedHcWorkspace{in.shape.rows, in.shape.width, in.shape.rank})),
        out(target, in.shape.rows, in.shape.width) {
    target.device().reserve(in.shape.rows);
  }

  GatedMixer mixer() const { return {{norm.data(), kEps}, down.get(), up.get()}; }
  void mix() const { device.run(GatedHcMixOp{streams.all, mixer(), workspace.data(), out}); }

  Device& device;
  DeviceStreams streams;
  Array<float> norm;
  std::unique_ptr<Matrix> down, up;
  Array<uint8_t> workspace;
  TestActivations out;
};

Kernel kernel_for(const Promise& promise, Phase phase, const Case& shape) {
  const Precision gemm_precision =
      std::max(promise.activation_precision,
               promise.gemm(phase, shape.rows, is_quantised(shape.type)).precision);
  if (!promise.gpu) return {"gated_streams/cpu", gemm_precision};
  const bool fits = shape.width % 64 == 0 && shape.rank <= 320;
  if (fits && phase == Phase::kDecode && shape.width <= 3072 &&
      (promise.set == "hopper" || promise.set == "ampere"))
    return {"gated_streams/mma", kF16};
  if (fits && phase == Phase::kDecode && promise.set.starts_with("rdna"))
    return {"gated_streams/dot", kF16};
  return {fits && promise.set == "hopper" ? "gated_streams/wgmma" : "gated_streams/portable",
          gemm_precision};
}

void check_mix(Case shape, Where where = Where::kEverywhere) {
  const MixInputs in(shape);
  const MixOracle oracle(in);
  const auto check_phase = [&](Target& target) {
    const Kernel kernel = kernel_for(target.promise(), target.phase(), shape);
    const Precision precision = kernel.precision;
    const DeviceMix mixed(target, in);
    mixed.mix();
    target.expect_kernels("gated_streams", {kernel.name});
    target.expect_close("streams", mixed.streams.values.read(), 4 * shape.width, oracle.values,
                        kF32);
    target.expect_close("gates", mixed.streams.gates.read(), 4, oracle.gates, precision);
    target.expect_close("result", mixed.out.read(), shape.width, oracle.result, precision);
    mixed.workspace.read();

    const DeviceMix last(target, in, 1);
    last.device.run(
        GatedHcMergeOp{last.streams.all, last.mixer(), last.workspace.data(), last.streams.branch});
    target.expect_kernels("gated_streams", {kernel.name});
    target.expect_close("merged", last.streams.branch.read(), shape.width, oracle.result,
                        precision);
  };
  const auto check = [&](Target& target) {
    for (const Phase phase : kPhases) {
      if (phase == Phase::kDecode && shape.rows > kMaxDecodeRows) continue;
      target.set_phase(phase);
      check_phase(target);
    }
  };
  for_each_target(fmt::format("{} x {}, rank {}, {}{}", shape.rows, shape.width, shape.rank,
                              traits_of(shape.type).name, shape.fresh ? ", fresh" : ""),
                  check, where);
}

std::vector<std::vector<float>> results_of(Target& target, const MixInputs& in) {
  const DeviceMix mixed(target, in);
  mixed.mix();
  return {mixed.streams.values.read(), mixed.streams.gates.read(), mixed.out.read()};
}

void check_bits(Case shape, Where where = Where::kEverywhere) {
  const MixInputs in(shape);
  const auto check = [&](Target& target) {
    for (const Phase phase : kPhases) {
      target.set_phase(phase);
      const auto whole = results_of(target, in);
      for (const RowRange range : {RowRange{0, 1}, {1, 1}, {shape.rows - 1, 1}, {5, 2}, {3, 34}}) {
        MixInputs some(shape);
        some.shape.rows = some.streams.rows = range.count;
        for (auto* rows : {&some.streams.values, &some.streams.gates, &some.streams.branch})
          *rows = range.of(*rows, shape.rows);
        const auto part = results_of(target, some);
        for (size_t i = 0; i < part.size(); ++i)
          target.expect(same_bits(part[i], range.of(whole[i], shape.rows)),
                        fmt::format("result {} of {} rows from {} differs in {}", i, range.count,
                                    range.first, phase == Phase::kDecode ? "decode" : "prefill"));
      }
    }
  };
  for_each_target(fmt::format("{} x {}, rank {}", shape.rows, shape.width, shape.rank), check,
                  where);
}

}  // namespace

TEST_CASE("gated hyper-connections are mixed" * doctest::test_suite("quick")) {
  for (const int rows : {1, 3, 35}) check_mix({rows, 64, 32});
}

TEST_SUITE("gated streams") {
  TEST_CASE("a gated mix matches float64 at every edge of its tiles") {
    for (const int rows : {1, 2, 8, 9, 17, 32, 33, 129}) {
      check_mix({rows, 320, 96});
      check_mix({rows, 36, 10, F32, F32}, Where::kCpu);  // A GPU refuses such widths.
      check_mix({rows, 40, 8, F32, F32});
    }
    for (const int rows : {1, 5}) {
      check_mix({rows, 3072, 8, F16, F32});
      check_mix({rows, 4096, 64});
      check_mix({rows, 64, 352});
    }
  }

  TEST_CASE("a gated mix at Flash-Next's size") {
    check_mix({1, 2560, 320});
    if (!has_gpu()) return;
    for (const int rows : {19, 1100}) check_mix({rows, 2560, 320}, Where::kGpus);
  }

  TEST_CASE("a gated mix takes quantised weights") {
    for (const int rows : {1, 11, 40}) {
      check_mix({rows, 192, 320, Q8_0, BF16});
      check_mix({rows, 192, 96, IQ4_NL, Q8_0});
      check_mix({rows, 320, 256, Q4_K, Q4_K});
    }
  }

  TEST_CASE("a gated mix gives a row the same bits at any width and offset") {
    check_bits({131, 320, 96});
    check_bits({40, 192, 320, Q8_0, BF16});
    check_bits({40, 64, 352});
    if (has_gpu()) check_bits({600, 2560, 320, Q8_0, BF16}, Where::kGpus);
  }

  TEST_CASE("fresh gated streams are copies of the branch") {
    for (const int rows : {1, 5, 37}) check_mix({rows, 128, 32, F16, F16, true});
  }

  TEST_CASE("replayed gated mixes give the bits of eager ones") {
    for (const int rows : {1, 12, 40}) {
      const MixInputs in({rows, 512, 320});
      for_each_target(fmt::format("{} rows", rows), [&](Target& target) {
        target.set_phase(Phase::kDecode);
        const DeviceMix eager(target, in);
        const DeviceMix replayed(target, in);
        for (int i = 0; i < 6; ++i) eager.mix();
        for (int i = 0; i < 3; ++i)
          target.device().replay(rows, [&] {
            replayed.mix();
            replayed.mix();
          });
        target.expect(same_bits(eager.streams.values.read(), replayed.streams.values.read()) &&
                          same_bits(eager.out.read(), replayed.out.read()),
                      "the replayed mixes differ");
      });
    }
  }
}

}  // namespace tessera::test::gated
