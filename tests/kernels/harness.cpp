#include "tests/kernels/harness.h"

#include <doctest/doctest.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <hwy/targets.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <list>
#include <stdexcept>
#include <utility>

#include "kernels/device/host.h"
#include "kernels/device/thread_pool.h"

namespace tessera::test {
namespace {

Kernel nvidia_decode(int tokens, const char* split_k) {
  return tokens <= 8 ? Kernel{"gemm/gemv", kF16, split_k} : Kernel{split_k, kF16};
}

Kernel tiled_gemm(bool quantised) {
  return quantised ? Kernel{"gemm/int8-mma", kInt8} : Kernel{"gemm/f16-mma", kF16};
}

Kernel rdna_gemm(Phase phase, int /*tokens*/, bool quantised) {
  if (phase == Phase::kPrefill) return tiled_gemm(quantised);
  return {"gemm/dot", kF16};
}

std::string mma_attention(Phase phase, HeadShape /*shape*/) {
  return phase == Phase::kDecode ? "attention/mma-split" : "attention/mma";
}

std::string scalar_attention(Phase /*phase*/, HeadShape /*shape*/) { return "attention/scalar"; }

const Promise& promise_of(bool gpu, const std::string& set) {
  static const Promise kPromises[] = {
      {false, "scalar", kF32, [](Phase, int, bool) { return Kernel{"gemm/scalar", kF32}; },
       scalar_attention},
      {false, "simd", kF32,
       [](Phase, int, bool quantised) {
         return quantised ? Kernel{"gemm/simd-int8", kInt8} : Kernel{"gemm/simd-f32", kF32};
       },
       [](Phase phase, HeadShape shape) -> std::string {
         if (shape.size % 4 != 0) return "attention/scalar";
         return phase == Phase::kDecode ? "attention/simd-split" : "attention/simd";
       }},
      {true, "scalar", kF16, [](Phase, int, bool) { return Kernel{"gemm/scalar", kF16}; },
       scalar_attention},
      {true, "hopper", kF16,
       [](Phase phase, int tokens, bool) {
         if (phase == Phase::kPrefill) return Kernel{"gemm/wgmma", kF16};
         return nvidia_decode(tokens, "gemm/split-k-wgmma");
       },
       [](Phase phase, HeadShape shape) -> std::string {
         if (phase == Phase::kPrefill && shape.size >= (shape.window > 0 ? 256 : 64))
           return "attention/wgmma";
         return mma_attention(phase, shape);
       }},
      {true, "ampere", kF16,
       [](Phase phase, int tokens, bool quantised) {
         if (phase == Phase::kPrefill) return tiled_gemm(quantised);
         return nvidia_decode(tokens, "gemm/split-k-mma");
       },
       mma_attention},
      {true, "rdna3", kF16, rdna_gemm, mma_attention},
      {true, "rdna4", kF16, rdna_gemm, mma_attention},
  };
  for (const Promise& promise : kPromises)
    if (promise.gpu == gpu && promise.set == set) return promise;
  throw std::runtime_error("the tests have no Promise for the kernels " + set);
}

constexpr size_t kGuardBytes = 1024;
constexpr uint8_t kGuard = 0xfe;   // NaN as f16, -1.7e38 as f32.
constexpr uint8_t kPoison = 0xff;  // NaN as both.
constexpr int kPrintedFailures = 6;

// The CPU's SIMD set once more for each lesser instruction set that this processor has.
void add_lesser_simd(std::list<Target>& targets) {
  std::set<std::string> seen = {open_device("cpu")->info().description};
  for (int64_t sets = hwy::SupportedTargets(); sets >= HWY_STATIC_TARGET; sets &= sets - 1) {
    hwy::SetSupportedTargetsForTest(sets);
    targets.emplace_back("cpu", DeviceOptions{.kernels = "simd", .trace = true});
    if (!seen.insert(targets.back().device().info().description).second) targets.pop_back();
  }
  hwy::SetSupportedTargetsForTest(0);
}

std::list<Target>& all_targets() {
  // Never destroyed: a GPU's runtime may shut down first.
  static auto* const kTargets = [] {
    auto* targets = new std::list<Target>;
    const bool with_cpu =
        std::getenv("TESSERA_TEST_GPUS_ONLY") == nullptr || device_names().size() == 1;
    for (const std::string& device : device_names())
      for (const std::string& set : kernel_sets(device))
        if (with_cpu || device != "cpu")
          targets->emplace_back(device, DeviceOptions{.kernels = set, .trace = true});
    if (with_cpu) add_lesser_simd(*targets);
    for (const Target& target : *targets)
      fmt::print("testing {} on {}\n", target.promise().set, target.device().info().description);
    return targets;
  }();
  return *kTargets;
}

}  // namespace

Target::Target(const std::string& device, const DeviceOptions& options)
    : device_(open_device(device, options)),
      promise_(&promise_of(device != "cpu", options.kernels)) {}

void Target::set_phase(Phase phase) {
  phase_ = phase;
  device_->set_phase(phase);
}

void Target::begin(const std::string& inputs) {
  set_phase(Phase::kPrefill);
  inputs_ = inputs;
  device_->take_trace();
}

void Target::expect(bool passed, const std::string& complaint) {
  const void* test_case = doctest::getContextOptions()->currentTest;
  if (std::exchange(test_case_, test_case) != test_case) failures_ = 0;
  if (passed) {
    CHECK(passed);
  } else if (++failures_ <= kPrintedFailures) {
    FAIL_CHECK(fmt::format(
        "[{} on {}] {}: {}{}", promise_->set, device_->info().description, inputs_, complaint,
        failures_ == kPrintedFailures ? " (further failures are not shown)" : ""));
  }
}

void Target::expect_close(const std::string& what, std::span<const float> got, int cols,
                          std::span<const Expected> expected, Precision precision) {
  const auto not_finite = [](float value) { return !std::isfinite(value); };
  if (const auto first = std::ranges::find_if(got, not_finite); first != got.end()) {
    const auto index = first - got.begin();
    expect(false, fmt::format("{} of {} {} are not finite; the first, [{}][{}], is {}",
                              std::ranges::count_if(got, not_finite), got.size(), what,
                              index / cols, index % cols, *first));
    return;
  }
  const auto excess = [&](const Expected& e) {
    return std::abs(got[e.index] - e.value) / (e.tolerance[precision] + 1e-300);
  };
  const auto wrong =
      std::ranges::count_if(expected, [&](const Expected& e) { return !(excess(e) <= 1); });
  if (expected.empty() || wrong == 0) {
    expect(!expected.empty(), "the oracle has no answers");
    return;
  }
  const Expected& worst = *std::ranges::max_element(expected, {}, excess);
  expect(false,
         fmt::format(
             "{} of {} checked {} are wrong; the worst, [{}][{}], is {:.7g} for {:.7g} +- {:.2g}",
             wrong, expected.size(), what, worst.index / cols, worst.index % cols, got[worst.index],
             worst.value, worst.tolerance[precision]));
}

Trace Target::expect_kernels(const std::string& op, const std::set<std::string>& kernels) {
  Trace trace = device_->take_trace();
  std::erase_if(trace.kernels,
                [&](const std::string& name) { return !name.starts_with(op + "/"); });
  expect(trace.kernels == kernels, fmt::format("ran {} instead of {}", trace.kernels, kernels));
  return trace;
}

Buffer Target::guarded(const void* data, size_t bytes) {
  std::vector<uint8_t> image(bytes + kGuardBytes, kPoison);
  if (data != nullptr) std::memcpy(image.data(), data, bytes);
  std::memset(image.data() + bytes, kGuard, kGuardBytes);
  Buffer memory = device_->allocate(image.size());
  device_->upload(memory.get(), image.data(), image.size());
  return memory;
}

void Target::read(const void* from, size_t bytes, void* to) {
  if (staging_bytes_ < bytes + kGuardBytes) {
    staging_bytes_ = 2 * bytes + kGuardBytes;
    staging_ = device_->allocate_host(staging_bytes_);
  }
  device_->download(staging_.get(), from, bytes + kGuardBytes);
  device_->synchronize();
  const auto* image = static_cast<const uint8_t*>(staging_.get());
  std::copy_n(image, bytes, static_cast<uint8_t*>(to));
  expect(std::all_of(image + bytes, image + bytes + kGuardBytes,
                     [](uint8_t b) { return b == kGuard; }),
         fmt::format("wrote past the end of {} bytes", bytes));
}

bool has_gpu() {
  const bool found = all_targets().front().promise().gpu;
  if (!found) MESSAGE("SKIPPED: there is no GPU");
  return found;
}

void for_each_target(const std::string& inputs, const std::function<void(Target&)>& test,
                     Where where) {
  for (Target& target : all_targets()) {
    if (where == (target.promise().gpu ? Where::kCpu : Where::kGpus)) continue;
    try {
      target.begin(inputs);
      test(target);
    } catch (const std::exception& error) {
      target.expect(false, error.what());
    }
  }
}

void parallel_for(int count, const std::function<void(int)>& body) {
  static cpu::ThreadPool pool(cpu::Host().cores());
  pool.run(count, [&](int index, int /*thread*/) { body(index); });
}

std::vector<float> TestActivations::read() const {
  bytes_.read();
  const TestTensor values(target_, activations_.rows, activations_.cols);
  target_.device().run(FromActivationsOp{activations_, values});
  return values.read();
}

}  // namespace tessera::test
