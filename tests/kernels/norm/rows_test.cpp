// The ops that treat each row alone.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "kernels/device/port.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

// f16 activations have a scale for each row, so they underflow relative to the row's peak.
std::vector<Expected> as_activations(const std::vector<double>& values, size_t cols,
                                     double f32_error) {
  std::vector<Expected> expected;
  for (size_t first = 0; first < values.size(); first += cols) {
    double peak = 0;
    for (size_t i = first; i < first + cols; ++i) peak = std::max(peak, std::abs(values[i]));
    for (size_t i = first; i < first + cols; ++i) {
      const double size = std::abs(values[i]);
      expected.push_back(
          {i, values[i], {f32_error * size, (f32_error + 0x1p-11) * size + 0x1p-25 * peak}});
    }
  }
  return expected;
}

std::vector<double> rms_norm(const std::vector<float>& x, const std::vector<float>& weight,
                             double eps) {
  std::vector<double> y;
  const size_t cols = weight.size();
  for (size_t first = 0; first < x.size(); first += cols) {
    double mean = 0;
    for (size_t i = 0; i < cols; ++i)
      mean += double{x[first + i]} * x[first + i] / static_cast<double>(cols);
    for (size_t i = 0; i < cols; ++i)
      y.push_back(double{weight[i]} * x[first + i] / std::sqrt(mean + eps));
  }
  return y;
}

// Row 1 has an outlier, row 2 is smaller than eps and row 3 is zero.
void check_activations(int rows, int cols) {
  constexpr float kEps = 1e-5F;
  Random random(rows + cols);
  std::vector<float> x = random.activations(rows, cols);
  const std::vector<float> weight = random.normals(cols);
  if (rows > 3) {
    x[cols + random.below(cols)] = -1e5F;
    for (int i = 0; i < cols; ++i) {
      x[2 * cols + i] *= 1e-6F;
      x[3 * cols + i] = 0;
    }
  }
  const auto copied = as_activations({x.begin(), x.end()}, cols, 0);
  const auto normalised =
      as_activations(rms_norm(x, weight, kEps), cols, 0x1p-24 * (16 + cols / 8.0));
  for_each_target(fmt::format("{} x {}", rows, cols), [&](Target& target) {
    const TestTensor input(target, x, cols);
    const Array norm_weight(target, weight);
    const TestActivations copy(target, rows, cols);
    const TestActivations norm(target, rows, cols);
    target.device().run(ToActivationsOp{input, copy});
    target.device().run(RmsNormOp{{input, {norm_weight.data(), kEps}, norm}});
    target.expect_close("to_operand outputs", copy.read(), cols, copied,
                        target.promise().activation_precision);
    target.expect_close("rms_norm outputs", norm.read(), cols, normalised,
                        target.promise().activation_precision);
    const TestActivations plain(target, rows, cols);
    target.device().run(RmsNormOp{{input, {}, plain}});
    target.expect_close("outputs of a norm without a weight", plain.read(), cols, copied,
                        target.promise().activation_precision);
    target.expect(same_bits(input.read(), x), "the input changed");
  });
}

void check_add_normed(int rows, int cols, bool weighted) {
  constexpr float kEps = 1e-3F;
  constexpr float kScale = 0.7F;
  Random random(rows + cols);
  const std::vector<float> stream = random.activations(rows, cols);
  const std::vector<float> branch = random.activations(rows, cols);
  const std::vector<float> weight = random.normals(weighted ? cols : 0);
  const std::vector<double> added =
      weighted ? rms_norm(branch, weight, kEps) : std::vector<double>(branch.begin(), branch.end());
  std::vector<Expected> expected;
  for (size_t i = 0; i < added.size(); ++i) {
    const double error =
        0x1p-24 * (4 * std::abs(stream[i]) + (16 + cols / 8.0) * std::abs(added[i]));
    expected.push_back({i, kScale * (stream[i] + added[i]), {error}});
  }
  for_each_target(fmt::format("{} x {}, weight {}", rows, cols, weighted), [&](Target& target) {
    const TestTensor x(target, stream, cols);
    const TestTensor y(target, branch, cols);
    const Array norm_weight(target, weight);
    const TestTensor out(target, rows, cols);
    target.device().run(AddNormedOp{{x, y, {norm_weight.data(), kEps}, kScale}, out});
    target.expect_close("sums", out.read(), cols, expected, kF32);
    target.expect(same_bits(x.read(), stream) && same_bits(y.read(), branch), "an input changed");
    target.device().run(AddNormedOp{{x, y, {norm_weight.data(), kEps}, kScale}, y});
    target.expect(same_bits(y.read(), out.read()), "the sums differ in the branch's place");
  });
}

double curve_at(Activation::Curve curve, double x) {
  if (curve == Activation::Curve::kSilu) return x / (1 + std::exp(-x));
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

// `up` is the middle third of a wider tensor.
void check_activate(int rows, int cols, Activation activation) {
  Random random(rows + cols);
  std::vector<float> gate = random.activations(rows, cols);
  gate[1] = -200;
  gate[2] = 200;
  const std::vector<float> wide = random.activations(rows, 3 * cols);
  const double limit = activation.limit;
  std::vector<double> products;
  std::vector<double> slack;  // A curve's tail is 1 + tanh, which cancels.
  for (size_t i = 0; i < gate.size(); ++i) {
    const double up =
        std::clamp<double>(wide[i / cols * 3 * cols + cols + i % cols], -limit, limit);
    products.push_back(curve_at(activation.curve, std::min<double>(gate[i], limit)) * up);
    slack.push_back(0x1p-20 * std::abs(gate[i] * up));
  }
  std::vector<Expected> expected = as_activations(products, cols, 0x1p-20);
  for (Expected& e : expected)
    for (double& tolerance : e.tolerance) tolerance += slack[e.index];
  for_each_target(
      fmt::format("{} x {}, curve {}, limit {}", rows, cols, static_cast<int>(activation.curve),
                  limit),
      [&](Target& target) {
        const TestTensor gates(target, gate, cols);
        const TestTensor ups(target, wide, 3 * cols);
        const TestActivations out(target, rows, cols);
        target.device().run(ActivateOp{gates, columns(ups, cols, cols), activation, out});
        target.expect_close("products", out.read(), cols, expected,
                            target.promise().activation_precision);
      });
}

// The gates start at the second column of a wider tensor.
void check_gate(int rows, int cols, int gate_cols) {
  Random random(rows + cols);
  const std::vector<float> values = random.activations(rows, cols);
  std::vector<float> wide = random.activations(rows, gate_cols + 2);
  wide[1] = -200;
  for_each_target(fmt::format("{} x {}, {} gates", rows, cols, gate_cols), [&](Target& target) {
    const TestTensor input(target, values, cols);
    const TestTensor gates(target, wide, gate_cols + 2);
    const TestActivations x(target, rows, cols);
    target.device().run(ToActivationsOp{input, x});
    const std::vector<float> before = x.read();
    std::vector<Expected> expected = as_activations({before.begin(), before.end()}, cols, 0x1p-20);
    for (Expected& e : expected)
      e.value /= 1 + std::exp(-double{
                         wide[e.index / cols * (gate_cols + 2) + 1 + e.index % cols % gate_cols]});
    target.device().run(GateOp{x, columns(gates, 1, gate_cols)});
    target.expect_close("gated", x.read(), cols, expected, target.promise().activation_precision);
  });
}

TEST_CASE("gate: for each column, or for all" * doctest::test_suite("quick")) {
  check_gate(3, 96, 96);
  check_gate(5, 1536, 1536);
  check_gate(4, 640, 1);
}

void check_embed(TensorType type, int vocab, int cols) {
  constexpr float kScale = 50.6F;
  Random random(vocab);
  const RandomMatrix table(random, type, vocab, cols);
  const HostMatrix host = table.host();
  const std::vector<Token> chosen = {5, vocab - 2, 0};
  std::vector<Token> tokens = {0, vocab - 1, ~1, ~0, ~2};
  while (tokens.size() < 40) tokens.push_back(random.below(vocab));

  std::vector<Expected> expected;
  std::vector<float> row(cols);
  for (const Token token : tokens) {
    decode_row(host, token < 0 ? chosen[~token] : token, row.data());
    double peak = 0;
    for (const float value : row) peak = std::max<double>(peak, std::abs(value));
    for (const float value : row)
      expected.push_back({expected.size(),
                          kScale * double{value},
                          {0x1p-22 * kScale * peak, 0x1p-9 * kScale * peak}});
  }
  for_each_target(fmt::format("{}[{} x {}]", traits_of(type).name, vocab, cols),
                  [&](Target& target) {
                    const auto matrix = target.device().load_matrix({&host, 1});
                    const Array ids(target, tokens);
                    const Array fed_back(target, chosen);
                    const TestTensor out(target, static_cast<int>(tokens.size()), cols);
                    target.device().run(EmbedOp{*matrix, ids.data(), fed_back.data(), kScale, out});
                    target.expect_close("embeddings", out.read(), cols, expected,
                                        target.promise().activation_precision);
                  });
}

TEST_SUITE_BEGIN("quick");

TEST_CASE("rows: activations and rms_norm") {
  for (const int cols : {32, 96, 576, 896, 4096, 12288}) check_activations(5, cols);
  check_activations(1, 4096);
  check_activations(130, 256);
}

TEST_CASE("rows: add_normed") {
  for (const bool weighted : {true, false}) {
    for (const int cols : {32, 96, 2560, 5376}) check_add_normed(3, cols, weighted);
    check_add_normed(130, 256, weighted);
  }
}

TEST_CASE("rows: activate") {
  for (const auto curve : {Activation::Curve::kSilu, Activation::Curve::kGelu}) {
    for (const int cols : {32, 256, 2112}) check_activate(5, cols, {curve});
    check_activate(70, 256, {curve, 1.5F});
  }
}

TEST_CASE("rows: add_bias to a classifier's few columns") {
  for_each_target("3 x 2", [](Target& target) {
    const TestTensor rows(target, {1, 2, 3, 4, 5, 6}, 2);
    const Array biases(target, std::vector<float>{10, 20});
    target.device().run(AddBiasOp{rows, biases.data()});
    target.expect(rows.read() == std::vector<float>{11, 22, 13, 24, 15, 26}, "wrong sums");
  });
}

TEST_CASE("rows: add_bias, and then squared_relu") {
  for (const int cols : {32, 100, 2880, 12288}) {
    Random random(cols);
    const std::vector<float> x = random.normals(size_t{3} * cols, 100), bias = random.normals(cols);
    std::vector<Expected> sums, squares;
    for (size_t i = 0; i < x.size(); ++i) {
      const double sum = double{x[i]} + bias[i % cols], square = sum > 0 ? sum * sum : 0;
      sums.push_back({i, sum, {0x1p-24 * std::abs(sum)}});
      squares.push_back({i, square, {0x1p-22 * square, 0x1p-10 * square + 0x1p-16}});
    }
    for_each_target(fmt::format("{} columns", cols), [&](Target& target) {
      const TestTensor rows(target, x, cols);
      const Array biases(target, bias);
      const TestActivations out(target, 3, cols);
      target.device().run(AddBiasOp{rows, biases.data()});
      target.device().run(SquaredReluOp{rows, out});
      target.expect_close("sums", rows.read(), cols, sums, kF32);
      target.expect_close("squares", out.read(), cols, squares,
                          target.promise().activation_precision);
    });
  }
}

TEST_CASE("rows: soft_cap") {
  constexpr float kCap = 30;
  for (const int cols : {7, 1031, 20'000}) {
    std::vector<float> x = Random(cols).normals(size_t{3} * cols, 25);
    std::ranges::copy(std::array{0.0F, 1e-3F, 1e30F, -1e30F}, x.begin());
    std::vector<Expected> expected;
    expected.reserve(x.size());
    for (const double value : x)
      expected.push_back({expected.size(), kCap * std::tanh(value / kCap), {0x1p-21 * kCap}});
    for_each_target(fmt::format("{} columns", cols), [&](Target& target) {
      const TestTensor logits(target, x, cols);
      target.device().run(SoftCapOp{logits, kCap});
      target.expect_close("logits", logits.read(), cols, expected, kF32);
      const TestTensor broken(target, 1, cols);
      target.device().run(SoftCapOp{broken, kCap});
      target.expect(std::isnan(broken.read()[0]), "a NaN was hidden from the sampler");
    });
  }
}

TEST_CASE("rows: embed") {
  for (const TypeTraits& traits : kTensorTypes)
    check_embed(traits.type, 141,
                traits.block_weights == 256 ? 512 : 3 * std::max(32, traits.block_weights));
}

TEST_CASE("rows: gather_rows") {
  for (const int cols : {32, 576, 4096}) {
    const std::vector<float> x = Random(cols).activations(20, cols);
    const std::vector<int32_t> rows = {19, 0, 7, 7, 3};
    std::vector<float> expected;
    for (const ptrdiff_t row : rows)
      expected.insert(expected.end(), x.begin() + row * cols, x.begin() + (row + 1) * cols);
    for_each_target(fmt::format("{} columns", cols), [&](Target& target) {
      const TestTensor input(target, x, cols);
      const Array indices(target, rows);
      const TestTensor out(target, static_cast<int>(rows.size()), cols);
      target.device().run(GatherRowsOp{input, indices.data(), out});
      target.expect(same_bits(out.read(), expected), "other rows were gathered");
    });
  }
}

TEST_CASE("device: memory and events") {
  for_each_target("copies", [](Target& target) {
    Device& device = target.device();
    const auto start = device.create_event(Timing::kOn);
    const auto stop = device.create_event(Timing::kOn);
    start->record();
    std::vector<uint8_t> bytes(1001, 7);
    const Array memory(target, bytes);
    device.zero(memory.data() + 3, 501);
    std::fill_n(bytes.begin() + 3, 501, 0);
    stop->record();
    stop->wait();
    target.expect(start->done() && stop->done() && stop->seconds_since(*start) >= 0,
                  "events are out of order");
    target.expect(memory.read() == bytes, "zero() cleared other bytes");
    target.expect(reinterpret_cast<uintptr_t>(memory.data()) % 256 == 0, "memory is not aligned");
    target.expect(device.free_memory() > 0 && device.free_memory() <= device.info().total_memory,
                  "free memory is implausible");
    target.expect(device.info().kernels == target.promise().set, "another set is in use");
  });
}

TEST_CASE("device: copies of any size and place, there and back") {
  constexpr size_t kCapacity = 300'000;
  Random random(1);
  std::vector<uint8_t> bytes(kCapacity);
  for (uint8_t& byte : bytes) byte = random.below(256);
  for (const size_t offset : {0, 4, 7})
    for (const size_t size : {4, 1001, 1028, 128 << 10, 200'000})
      for_each_target(fmt::format("{} bytes at {}", size, offset), [&](Target& target) {
        Device& device = target.device();
        const auto port = device.open_port();
        const Buffer host = device.allocate_host(kCapacity);
        const std::vector<uint8_t> zeros(kCapacity);
        const Array first(target, zeros);
        const Array second(target, zeros);
        const Array third(target, zeros);
        device.take_trace();
        device.upload(first.data() + offset, bytes.data(), size);
        device.copy(second.data() + offset, first.data() + offset, size);
        port->deposit(host.get(), second.data() + offset, size);
        port->fetch(third.data() + offset, host.get(), size);
        const bool by_kernel =
            device.info().name.starts_with("cuda") && (offset | size) % 4 == 0 && size <= 128 << 10;
        target.expect(device.take_trace().kernels.contains("copy/short") == by_kernel,
                      "the copies went another way");
        std::vector<uint8_t> expected = zeros;
        std::copy_n(bytes.data(), size, expected.data() + offset);
        target.expect(third.read() == expected, "other bytes arrived");
      });
}

TEST_CASE("device: the trace counts downloads and waits") {
  for_each_target("copies", [](Target& target) {
    Device& device = target.device();
    const Array<float> memory(target, 8);
    const Buffer host = device.allocate_host(sizeof(float));
    device.take_trace();
    memory.write({1, 2});
    device.copy(memory.data() + 4, memory.data(), sizeof(float));
    const Trace quiet = device.take_trace();
    target.expect(quiet.downloads == 0 && quiet.waits == 0, "other copies were counted");
    for (int i = 0; i < 2; ++i) device.download(host.get(), memory.data(), sizeof(float));
    device.synchronize();
    const Trace busy = device.take_trace();
    target.expect(busy.downloads == 2 && busy.waits == 1,
                  fmt::format("counted {} downloads and {} waits", busy.downloads, busy.waits));
  });
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::test
