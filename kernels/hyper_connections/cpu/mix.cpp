// Hyper-connections on the CPU. Beside a layer's GEMMs this is little work, so plain loops serve
// both kernel sets.
#include <algorithm>
#include <array>
#include <numeric>

#include "kernels/device/cpu/cpu_device.h"
#include "kernels/hyper_connections/gates.h"

namespace tessera::cpu {
namespace {

// A fixed count that the compiler turns into vectors. Every width is a multiple of it.
constexpr int kRun = 4;

// `count` covers all four residual streams.
float dot(const float* a, const float* b, int count) {
  std::array<float, size_t{kStreams} * kRun> sums{};
  for (int first = 0; first < count; first += sums.size())
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += a[first + i] * b[first + i];
  return std::accumulate(sums.begin(), sums.end(), 0.0F);
}

void join_branch(const HyperConnections& streams, int row) {
  const size_t width = streams.branch.cols;
  const float* branch = row_of(streams.branch, row);
  const float* gates = row_of(streams.gates, row);
  float* x = row_of(streams.values, row);
  if (streams.fresh) {
    for (int t = 0; t < kStreams; ++t) std::copy_n(branch, width, x + t * width);
    return;
  }
  for (size_t col = 0; col < width; col += kRun) {
    float joined[kStreams][kRun];
    for (int t = 0; t < kStreams; ++t) {
      for (int i = 0; i < kRun; ++i) joined[t][i] = gates[kPostGates + t] * branch[col + i];
      for (int s = 0; s < kStreams; ++s)
        for (int i = 0; i < kRun; ++i)
          joined[t][i] += gates[kMatrixGates + s * kStreams + t] * x[s * width + col + i];
    }
    for (int t = 0; t < kStreams; ++t) std::copy_n(joined[t], kRun, x + t * width + col);
  }
}

void write_gates(const Mixer& mixer, const float* logits, float* gates) {
  std::transform(logits + kPostGates, logits + kMatrixGates, gates + kPostGates, post_gate);
  StreamMatrix matrix;
  std::copy(logits + kMatrixGates, logits + kGates, matrix.at);
  matrix.sinkhorn(mixer);
  std::ranges::copy(matrix.at, gates + kMatrixGates);
}

void weigh_streams(const Mixer& mixer, const float* logits, const float* x, std::span<float> out) {
  std::ranges::fill(out, 0);
  for (int s = 0; s < kStreams; ++s, x += out.size()) {
    const float pre = pre_gate(mixer, logits[s]);
    for (size_t col = 0; col < out.size(); ++col) out[col] += pre * x[col];
  }
}

class CpuHyperConnections {
 public:
  explicit CpuHyperConnections(CpuDevice& device)
      : context_(device.context()), kernels_(device.kernels()) {}

  void run(const HcMixOp& op) {
    const auto& [streams, mixer, norm, out] = op;
    project(streams, mixer, kGates);
    context_.pool.run(out.rows, [&](int row, int /*thread*/) {
      const std::span mixed(row_of({static_cast<float*>(out.data), out.rows, out.cols}, row),
                            out.cols);
      write_gates(mixer, logits_.of(row), row_of(streams.gates, row));
      weigh_streams(mixer, logits_.of(row), row_of(streams.values, row), mixed);
      if (norm.weight != nullptr) kernels_.normalise(mixed, norm, mixed.data());
    });
  }

  void run(const HcMergeOp& op) {
    const auto& [streams, mixer, out] = op;
    project(streams, mixer, kStreams);
    context_.pool.run(out.rows, [&](int row, int /*thread*/) {
      weigh_streams(mixer, logits_.of(row), row_of(streams.values, row),
                    {row_of(out, row), row_of(out, row + 1)});
    });
  }

 private:
  // Joins the branch and finds the first `gates` logits, four to a task so that one token is
  // spread over the threads.
  void project(const HyperConnections& streams, const Mixer& mixer, int gates) {
    context_.ran("streams/cpu");
    const Tensor x = streams.values;
    logits_.reserve(x.rows, kGates);
    context_.pool.run(x.rows, [&](int row, int /*thread*/) { join_branch(streams, row); });
    const int tasks_each = gates / kStreams;
    context_.pool.run(x.rows * tasks_each, [&](int task, int /*thread*/) {
      const int row = task / tasks_each;
      const float* values = row_of(x, row);
      const float gain = stream_gain(mixer, dot(values, values, x.cols), streams.branch.cols);
      for (int i = 0; i < kStreams; ++i) {
        const int gate = task % tasks_each * kStreams + i;
        const float* weights = mixer.projection + static_cast<size_t>(gate) * x.cols;
        logits_.of(row)[gate] = GateLogit(mixer, gate)(gain * dot(weights, values, x.cols));
      }
    });
  }

  Context& context_;
  const KernelSet& kernels_;
  Scratch logits_;
};

}  // namespace

template <>
void execute(CpuDevice& device, const HcMixOp& op) {
  device.state<CpuHyperConnections>().run(op);
}

template <>
void execute(CpuDevice& device, const HcMergeOp& op) {
  device.state<CpuHyperConnections>().run(op);
}

}  // namespace tessera::cpu
