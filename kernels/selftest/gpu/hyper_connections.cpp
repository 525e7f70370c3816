// The start-up self-test of HcKernels against the portable kernels.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <random>
#include <stdexcept>
#include <utility>
#include <vector>

#include "kernels/device/gpu/gpu_device.h"
#include "kernels/hyper_connections/gated_ops.h"
#include "kernels/hyper_connections/gpu/mix.h"

namespace tessera::gpu {
namespace {

constexpr float kTolerance = 0.01F;  // Of the largest result.
constexpr int kNoise = 100'003;      // A prime, so that no two rows are alike.
constexpr int kComparedRows = 150;   // The last ones.

class SelfTest {
 public:
  SelfTest(GpuDevice& device, const KernelSet& kernels) : device_(device), kernels_(kernels) {
    std::minstd_rand random;
    for (float& value : noise_) value = static_cast<float>(random()) * 0x1p-30F - 1;
  }

  void mix(int rows, int width) {
    const Tensor weights = filled(kGates, kStreams * width);
    const Tensor scale = filled(1, 3);
    const std::vector<float> small(3, 0.02F);
    device_.upload(scale.data, small.data(), sizeof(float) * small.size());
    compare("a mix", Phase::kPrefill, rows, width, kGates,
            [&](const HyperConnections& streams, Activations out) {
              device_.run(HcMixOp{streams,
                                  {weights.data, weights.data, scale.data, 1e-6F, 1e-6F, 3},
                                  {weights.data, 1e-6F},
                                  out});
            });
  }

  void gated_mix(TensorType type) {
    constexpr int kWidth = 320, kRank = 320;
    // Small halves make a valid matrix of either type.
    std::vector<uint16_t> halves(size_t{kStreams} * kWidth * (kRank + kStreams));
    std::minstd_rand random;
    for (uint16_t& half : halves)
      half = (random() & 0x87ff) + (is_quantised(type) ? 0x1400 : 0x2c00);
    const auto* bytes = reinterpret_cast<const uint8_t*>(halves.data());
    const HostMatrix parts[] = {{type, kRank + kStreams, kStreams * kWidth, bytes},
                                {type, kStreams * kWidth, kRank, bytes}};
    const auto down = device_.load_matrix({&parts[0], 1});
    const auto up = device_.load_matrix({&parts[1], 1});
    const GatedMixer mixer{{filled(1, kStreams * kWidth).data, 1e-6F}, down.get(), up.get()};
    void* workspace =
        allocate(device_.workspace_bytes(GatedHcWorkspace{kComparedRows, kWidth, kRank}));
    for (const auto& [phase, rows] : {std::pair(Phase::kDecode, 1), std::pair(Phase::kDecode, 19),
                                      std::pair(Phase::kPrefill, kComparedRows)})
      compare(fmt::format("a gated {} mix", traits_of(type).name), phase, rows, kWidth, kStreams,
              [&](const HyperConnections& streams, Activations out) {
                device_.run(GatedHcMixOp{streams, mixer, workspace, out});
              });
  }

 private:
  using Op = std::function<void(const HyperConnections&, Activations)>;

  void* allocate(size_t bytes) { return memory_.emplace_back(device_.allocate(bytes)).get(); }

  Tensor empty(int rows, int cols) {
    return {static_cast<float*>(allocate(sizeof(float) * rows * cols)), rows, cols};
  }

  Tensor filled(int rows, int cols) { return fill(empty(rows, cols)); }

  Tensor fill(Tensor x) {
    const size_t count = static_cast<size_t>(x.rows) * x.cols;
    device_.upload(x.data, noise_.data(), sizeof(float) * std::min<size_t>(count, kNoise));
    for (size_t done = kNoise; done < count; done *= 2)
      device_.copy(x.data + done, x.data, sizeof(float) * std::min(done, count - done));
    return x;
  }

  // The result of a second mix, which shows what the first left in the streams and the gates.
  std::vector<float> result(const KernelSet& kernels, const HyperConnections& streams,
                            Activations out, const Op& op) {
    device_.use(kernels);
    for (const Tensor x : {streams.values, streams.gates, streams.branch}) fill(x);
    device_.zero(out.data, device_.activation_bytes(out.rows, out.cols));
    op(streams, out);
    op(streams, out);
    device_.run(FromActivationsOp{out, streams.branch});
    std::vector<float> values(static_cast<size_t>(std::min(out.rows, kComparedRows)) * out.cols);
    const float* end = streams.branch.data + static_cast<size_t>(out.rows) * out.cols;
    device_.download(values.data(), end - values.size(), sizeof(float) * values.size());
    device_.synchronize();
    return values;
  }

  // The kernels under test go first, so that they cannot profit from what the others left behind.
  void compare(const std::string& what, Phase phase, int rows, int width, int gates, const Op& op) {
    const HyperConnections streams{empty(rows, kStreams * width), empty(rows, gates),
                                   empty(rows, width)};
    const Activations out{allocate(device_.activation_bytes(rows, width)), rows, width};
    device_.set_phase(phase);
    const std::vector<float> got =
        result({.hyper_connections = kernels_.hyper_connections}, streams, out, op);
    const std::vector<float> expected = result({}, streams, out, op);
    device_.set_phase(Phase::kPrefill);
    float largest = 0;
    for (const float value : expected) largest = std::max(largest, std::abs(value));
    for (size_t i = 0; i < got.size(); ++i)
      if (!(std::abs(got[i] - expected[i]) < kTolerance * largest))
        throw std::runtime_error(fmt::format("{} of {} tokens gave {:.4g} instead of {:.4g}", what,
                                             rows, got[i], expected[i]));
  }

  GpuDevice& device_;
  const KernelSet& kernels_;
  std::vector<float> noise_ = std::vector<float>(kNoise);
  std::vector<Buffer> memory_;
};

}  // namespace

void test_hyper_connections(GpuDevice& device, const KernelSet& kernels) {
  SelfTest test(device, kernels);
  if (kernels.hyper_connections->mix != run_mix) test.mix(kOnePassTokens, kOnePassWidth);
  for (const TensorType type : {TensorType::F16, TensorType::Q8_0}) test.gated_mix(type);
}

}  // namespace tessera::gpu
