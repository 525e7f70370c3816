#include <doctest/doctest.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/quant/half.h"
#include "kernels/selftest/gpu/self_test.h"
#include "tests/kernels/gpu/probes.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

void for_each_mma(
    const std::function<void(const TestedMma&, const gpu::Card&, const gpu::KernelSet&)>& test) {
  if (!has_gpu()) return;
  const gpu::Card card = gpu::describe_card(0);
  for (const TestedMma& mma : tested_mmas()) {
    CAPTURE(mma.set);
    const auto set = std::ranges::find(card.kernel_sets, mma.set, &gpu::KernelSet::name);
    if (set != card.kernel_sets.end())
      test(mma, card, *set);
    else
      MESSAGE("SKIPPED: this card cannot run ", mma.set);
  }
}

// The halves are integers so small that every result is exact, even as f16.
Probe random_probe() {
  Random random(1);
  Probe probe{};
  std::memset(probe.results, 0xff, sizeof(probe.results));
  for (int input = 0; input < Probe::kInputs; ++input) {
    for (auto& row : probe.inputs[input]) {
      for (int byte = 0; byte < Probe::kRowBytes; byte += 2) {
        const uint16_t bits = input < Probe::kLeftBytes
                                  ? float_to_f16(static_cast<float>(random.below(21) - 10))
                                  : random.bits();
        std::memcpy(row + byte, &bits, sizeof(bits));
      }
    }
  }
  return probe;
}

double expected(const Probe& probe, int result, int row, int col) {
  const auto start = [&](Probe::Input input, int index) {
    return &probe.inputs[input][Probe::kFirstRow + index][size_t{16} * Probe::kFirstChunk];
  };
  const auto half = [&](Probe::Input input, int index, size_t k) {
    return f16_to_float(start(input, index)[2 * k] | start(input, index)[2 * k + 1] << 8);
  };
  const auto bytes = [&](int k) {
    return static_cast<int8_t>(start(Probe::kLeftBytes, row)[k]) *
           static_cast<int8_t>(start(Probe::kRightBytes, col)[k]);
  };
  const auto term = [&](int k) -> double {
    switch (result) {
      case Probe::kHalves:
        return half(Probe::kLeftHalves, row, k) * half(Probe::kRightHalves, col, k);
      case Probe::kTransposed:
        return half(Probe::kLeftHalves, row, k) * half(Probe::kRightHalves, k, col);
      case Probe::kChained:
        return expected(probe, Probe::kHalves, row, k) * half(Probe::kRightHalves, k, col);
      case Probe::kBytes: return bytes(k) + bytes(16 + k);
      case Probe::kFirstChunkBytes: return bytes(k);
      case Probe::kSecondChunkBytes: return bytes(16 + k);
      default: return expected(probe, Probe::kHalves, row, k);
    }
  };
  double sum = result == Probe::kChained || result == Probe::kRowTotals ? 0 : Probe::kAddend;
  for (int k = 0; k < 16; ++k) sum += term(k);
  return sum;
}

// A GEMM kernel that loses the last token, for one layout only.
gpu::KernelSet::GemmKernel sound_gemm = nullptr;
void faulty_gemm(gpu::Stream& stream, const gpu::Gemm& gemm) {
  gpu::Gemm shorter = gemm;
  if (gemm.segments[0].layout == gpu::Layout::kQ3K && gemm.x.rows > 1) --shorter.x.rows;
  sound_gemm(stream, shorter);
}

// Runs each of a KernelSet's four kernels, and says which of them were the portable ones.
std::array<bool, 4> portable_kernels(Device& device) {
  constexpr int kCols = 256;
  constexpr int kTokens = 64;
  Random random(1);
  const RandomMatrix weights(random, TensorType::Q8_0, kCols, kCols);
  const HostMatrix host = weights.host();
  const auto matrix = device.load_matrix({&host, 1});
  device.reserve(kTokens);
  const size_t bytes = sizeof(float) * kTokens * kCols;
  const Buffer zeros = device.allocate(bytes);
  const Buffer out = device.allocate(bytes);
  device.zero(zeros.get(), bytes);
  const auto batch = device.create_batch({4, 1, 64}, {kTokens, 1, kTokens});

  const auto set_phase = [&](int tokens) {
    device.set_phase(tokens == 1 ? Phase::kDecode : Phase::kPrefill);
  };
  const auto gemm = [&](int tokens) {
    set_phase(tokens);
    device.run(GemmOp{
        {zeros.get(), tokens, kCols}, *matrix, {static_cast<float*>(out.get()), tokens, kCols}});
    return device.take_trace().kernels.contains("gemm/scalar");
  };
  const auto attention = [&](int tokens) {
    set_phase(tokens);
    const int32_t page = 0;
    const BatchSpan span{0, tokens, {&page, 1}};
    batch->assign({&span, 1});
    device.run(AttentionOp{{zeros.get(), tokens, kCols},
                           {},
                           *batch,
                           {zeros.get(), zeros.get(), 1},
                           {out.get(), tokens, kCols}});
    return device.take_trace().kernels.contains("attention/scalar");
  };
  return {gemm(1), gemm(kTokens), attention(kTokens), attention(1)};
}

TEST_SUITE_BEGIN("mma");

TEST_CASE("MMA traits: loads, MMAs and lane maps, one at a time") {
  for_each_mma([](const TestedMma& mma, const gpu::Card& card, const gpu::KernelSet& set) {
    gpu::GpuDevice device(0, card, set, {});
    Probe probe = random_probe();
    const Buffer memory = device.allocate(sizeof(probe));
    device.upload(memory.get(), &probe, sizeof(probe));
    device.synchronize();
    gpu::Stream stream;
    stream.shared_bytes = set.shared_bytes;
    mma.probe(stream, static_cast<Probe*>(memory.get()));
    gpu::check(GPU_API(Memcpy)(&probe, memory.get(), sizeof(probe), GPU_API(MemcpyDeviceToHost)),
               "probing");

    for (int result = 0; result < Probe::kResults; ++result) {
      int wrong = 0;
      for (int row = 0; row < 16; ++row)
        for (int col = 0; col < 16; ++col)
          if (!(std::abs(probe.results[result][row][col] - expected(probe, result, row, col)) <
                0.5))
            ++wrong;
      CAPTURE(result);
      CHECK(wrong == 0);
    }
  });
}

TEST_CASE("self-test: every kernel of every set passes, and leaves no trace") {
  if (!has_gpu()) return;
  const std::string name = device_names().front();
  for (const std::string& set : kernel_sets(name)) {
    const auto device = open_device(name, {.kernels = set, .trace = true});
    const std::vector<std::string>& lines = device->info().self_test;
    fmt::print("self-test of {}: {}\n", set, lines);
    const auto passed = [](const std::string& line) { return line.ends_with(": passed"); };
    // The last line is the time taken.
    CHECK(std::ranges::count_if(lines, passed) == (set == "scalar" ? 0 : std::ssize(lines) - 1));
    CHECK((set == "scalar" || lines.size() > 6));
    const Trace trace = device->take_trace();
    CHECK(trace.kernels.empty());
    CHECK(trace.key_tiles_loaded == 0);
  }
}

TEST_CASE("self-test: a wrong kernel, and no other, gives way to the portable one") {
  for_each_mma([](const TestedMma& mma, const gpu::Card& card, const gpu::KernelSet& set) {
    for (int planted = 0; planted < 4; ++planted) {
      CAPTURE(planted);
      gpu::KernelSet wrong = set;
      if (planted == 0) sound_gemm = std::exchange(wrong.gemm_decode, faulty_gemm);
      if (planted == 1) sound_gemm = std::exchange(wrong.gemm_prefill, faulty_gemm);
      if (planted == 2) wrong.attend_prefill = mma.wrong_prefill;
      if (planted == 3) wrong.attend_splits = mma.wrong_splits;
      gpu::GpuDevice device(0, card, wrong, {.trace = true});
      gpu::self_test(device, wrong);

      const std::array<bool, 4> portable = portable_kernels(device);
      for (int kernel = 0; kernel < 4; ++kernel) {
        const std::string& line = device.info().self_test.at(kernel);
        CAPTURE(line);
        CHECK((line.find("FAILED") != std::string::npos) == (kernel == planted));
        CHECK(portable[kernel] == (kernel == planted));
      }
    }
  });
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::test
