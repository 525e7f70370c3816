// Times one op after another, and prints each beside the device's peak rates.
#pragma once

#include <cstdint>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "kernels/device/device.h"
#include "runtime/load.h"

namespace tessera::op_bench {

// An op takes its inputs in turn from copies that add up to this, so that no cache holds them.
inline constexpr size_t kUncachedBytes = size_t{200} << 20;

// An op that does not attend is timed as decode up to so many tokens, and else as prefill.
inline constexpr int kMaxDecodeRows = 128;

inline Phase phase_for(int tokens) {
  return tokens <= kMaxDecodeRows ? Phase::kDecode : Phase::kPrefill;
}

struct Work {
  double flops = 0;
  double bytes = 0;   // That must come from memory.
  bool int8 = false;  // Whether the device may multiply in int8.
};

struct OpBenchOptions {
  RunnerOptions runner;
  std::vector<int> tokens;  // In each GEMM. Empty: a few that suit the device.
};

class OpBench {
 public:
  OpBench(Device& device, const OpBenchOptions& options);  // Prints the table's head.

  Device& device() const { return device_; }
  bool on_gpu() const { return device_.info().name != "cpu"; }
  const RunnerOptions& runner() const { return options_.runner; }
  std::vector<int> token_counts() const;

  std::mt19937& random() { return random_; }
  std::vector<uint8_t> random_weights(const HostMatrix& shape);  // All scales are below 2.
  Buffer random_floats(size_t count);

  // The median of five runs over all copies. Short ops are replayed from a graph, as in a decode
  // step.
  void report(const std::string& name, Work work, size_t copies, bool replayed,
              const std::function<void(size_t)>& op) {
    report_on(device_, name, work, copies, replayed, op);
  }
  // For the same processor, opened with other kernels.
  void report_on(Device& device, const std::string& name, Work work, size_t copies, bool replayed,
                 const std::function<void(size_t)>& op);

 private:
  Device& device_;
  const OpBenchOptions& options_;
  PeakRates peaks_;
  std::mt19937 random_;
  std::vector<float> normal_;
  uint64_t replay_key_ = 0;
};

// The groups of rows that --ops chooses among.
void bench_gemm(OpBench& bench);
void bench_formats(OpBench& bench);
void bench_attention(OpBench& bench);
void bench_compressor(OpBench& bench);
void bench_blocks(OpBench& bench);
void bench_hyper_connections(OpBench& bench);
void bench_gated_hyper_connections(OpBench& bench);
void bench_experts(OpBench& bench);
void bench_delta(OpBench& bench);
void bench_sampling(OpBench& bench);
void bench_collectives(OpBench& bench);

}  // namespace tessera::op_bench
