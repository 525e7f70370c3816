#include "bench/ops/op_bench.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdio>

namespace tessera::op_bench {

OpBench::OpBench(Device& device, const OpBenchOptions& options)
    : device_(device), options_(options), peaks_(device.measure_peak_rates()) {
  fmt::print("{}, {} kernels. Ceilings: {:.0f} GB/s", device_.info().description,
             device_.info().kernels, peaks_.bytes_per_second / 1e9);
  if (peaks_.f16_flops > 0) fmt::print(", {:.0f} TFLOP/s in f16", peaks_.f16_flops / 1e12);
  if (peaks_.int8_ops > 0) fmt::print(", {:.0f} TOP/s in int8", peaks_.int8_ops / 1e12);
  fmt::print("\n\n| {1:<44} | {2:>9} | {3:>8} | {4:>6} | {5:>10} |\n", "", "op", "µs", "TFLOP/s",
             "GB/s", "of ceiling");
  fmt::print("| {0:-<44} | {0:-<8}: | {0:-<7}: | {0:-<5}: | {0:-<9}: |\n", "");
}

std::vector<int> OpBench::token_counts() const {
  if (!options_.tokens.empty()) return options_.tokens;
  return on_gpu() ? std::vector{1, 32, 512, 2048} : std::vector{1, 64};
}

std::vector<uint8_t> OpBench::random_weights(const HostMatrix& shape) {
  const size_t size = shape.bytes();
  std::vector<uint8_t> bytes(size);
  for (size_t i = 0; i + 1 < size; i += 2) {
    const auto bits = random_();
    bytes[i] = bits;
    bytes[i + 1] = bits >> 8 & 0xbf;
  }
  // An MXFP4 block starts with its exponent, which a GPU needs within f16's range.
  constexpr size_t kMxfp4BlockBytes = 17;
  for (size_t i = 0; shape.type == TensorType::MXFP4 && i < size; i += kMxfp4BlockBytes)
    bytes[i] = 120 + bytes[i] % 8;
  return bytes;
}

Buffer OpBench::random_floats(size_t count) {
  if (normal_.empty()) {
    std::normal_distribution<float> normal;
    normal_.resize(1'000'003);  // A prime, so that no two rows are alike.
    for (float& value : normal_) value = normal(random_);
  }
  Buffer buffer = device_.allocate(count * sizeof(float));
  for (size_t done = 0; done < count; done += normal_.size())
    device_.upload(static_cast<float*>(buffer.get()) + done, normal_.data(),
                   std::min(normal_.size(), count - done) * sizeof(float));
  return buffer;
}

void OpBench::report_on(Device& device, const std::string& name, Work work, size_t copies,
                        bool replayed, const std::function<void(size_t)>& op) {
  const size_t calls = replayed ? 4 * copies : std::min<size_t>(copies, 4);
  const std::function<void()> ops = [&] {
    for (size_t call = 0; call < calls; ++call) op(call % copies);
  };
  std::array<std::unique_ptr<Event>, 6> marks;
  for (auto& mark : marks) mark = device.create_event(Timing::kOn);
  ++replay_key_;
  for (auto& mark : marks) {
    replayed ? device.replay(replay_key_, ops) : ops();
    mark->record();
  }
  device.synchronize();
  std::array<double, 5> runs{};
  for (size_t i = 0; i < runs.size(); ++i) runs[i] = marks[i + 1]->seconds_since(*marks[i]);
  std::ranges::sort(runs);
  const double seconds = runs[2] / static_cast<double>(calls);

  double least = work.bytes / peaks_.bytes_per_second;
  const double peak = std::max(peaks_.f16_flops, work.int8 ? peaks_.int8_ops : 0);
  if (peak > 0) least = std::max(least, work.flops / peak);
  fmt::print("| {:<44} | {:>9.1f} | {:>8.1f} | {:>6.0f} | {:>9.0f}% |\n", name, 1e6 * seconds,
             work.flops / seconds / 1e12, work.bytes / seconds / 1e9, 100 * least / seconds);
  std::fflush(stdout);
}

}  // namespace tessera::op_bench
