// One hyper-connection mix at DeepSeek-V4-Flash's width, and the same mix left to the host.
#include <fmt/format.h>

#include <algorithm>

#include "bench/ops/op_bench.h"
#include "kernels/hyper_connections/ops.h"

namespace tessera::op_bench {
namespace {

constexpr int kWidth = 4096;
constexpr int kFlat = kStreams * kWidth;
constexpr size_t kWeightBytes = sizeof(float) * kGates * kFlat;

// The streams are read and written, the branch is read, and the result is written in f16.
Work work_of(int tokens) {
  return {2.0 * tokens * (kGates + kStreams + 2) * kFlat,
          (4.0 * (2 * kFlat + kWidth) + 2.0 * kWidth) * tokens + kWeightBytes};
}

// A mix with all its inputs, in the memory of one device. `noise` has kGates * kFlat values.
class Mix {
 public:
  Mix(Device& device, int tokens, const std::vector<float>& noise)
      : device_(device),
        streams_{filled(tokens, kFlat, noise), filled(tokens, kGates, noise),
                 filled(tokens, kWidth, noise)},
        weights_(filled(kGates, kFlat, noise).data),
        out_{allocate(device.activation_bytes(tokens, kWidth)), tokens, kWidth} {}

  Tensor branch() const { return streams_.branch; }
  Activations out() const { return out_; }
  void run() const {
    device_.run(HcMixOp{
        streams_, {weights_, weights_, weights_, 1e-6F, 1e-6F, 20}, {weights_, 1e-6F}, out_});
  }

 private:
  void* allocate(size_t bytes) { return memory_.emplace_back(device_.allocate(bytes)).get(); }

  Tensor filled(int rows, int cols, const std::vector<float>& noise) {
    const size_t count = static_cast<size_t>(rows) * cols;
    auto* data = static_cast<float*>(allocate(sizeof(float) * count));
    for (size_t done = 0; done < count; done += noise.size())
      device_.upload(data + done, noise.data(),
                     sizeof(float) * std::min(noise.size(), count - done));
    return {data, rows, cols};
  }

  Device& device_;
  std::vector<Buffer> memory_;
  HyperConnections streams_;
  const float* weights_;
  Activations out_;
};

// The mix on the host, at its cheapest: the streams stay on the host, so only a sublayer's result
// and input travel.
void bench_on_host(OpBench& bench, const Mix& on_device, const std::vector<float>& noise) {
  Device& device = bench.device();
  const Tensor branch = on_device.branch();
  const size_t bytes = sizeof(float) * branch.rows * branch.cols;
  const auto host = open_device("cpu", {.threads = bench.runner().threads});
  const Mix on_host(*host, branch.rows, noise);
  const Buffer staging = device.allocate_host(bytes);
  const Tensor staged{static_cast<float*>(staging.get()), branch.rows, branch.cols};
  bench.report(fmt::format("  on the host, with copies, {} tokens", branch.rows),
               work_of(branch.rows), 1, false, [&](size_t /*copy*/) {
                 device.download(staged.data, branch.data, bytes);
                 device.synchronize();
                 host->upload(on_host.branch().data, staged.data, bytes);
                 on_host.run();
                 host->run(FromActivationsOp{on_host.out(), staged});
                 device.upload(branch.data, staged.data, bytes);
                 device.run(ToActivationsOp{branch, on_device.out()});
               });
}

}  // namespace

void bench_hyper_connections(OpBench& bench) {
  std::vector<float> noise(size_t{kGates} * kFlat);
  std::normal_distribution<float> normal(0, 0.1F);
  for (float& value : noise) value = normal(bench.random());
  for (const int tokens : bench.token_counts()) {
    const Work work = work_of(tokens);
    std::vector<Mix> copies;
    while (static_cast<double>(copies.size()) * work.bytes < kUncachedBytes)
      copies.emplace_back(bench.device(), tokens, noise);
    bench.device().reserve(tokens);
    const bool decodes = tokens <= kMaxDecodeRows;
    bench.device().set_phase(phase_for(tokens));
    bench.report(fmt::format("hyper-connection {}x{}, {} tokens", kStreams, kWidth, tokens), work,
                 copies.size(), decodes, [&](size_t copy) { copies[copy].run(); });
    if (bench.on_gpu()) bench_on_host(bench, copies.front(), noise);
  }
}

}  // namespace tessera::op_bench
