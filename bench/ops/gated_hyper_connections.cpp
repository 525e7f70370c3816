// A gated hyper-connection mix and the n-gram layer, at Flash-Next's size.
#include <fmt/format.h>

#include <array>

#include "bench/ops/op_bench.h"
#include "kernels/hyper_connections/gated_ops.h"

namespace tessera::op_bench {
namespace {

constexpr int kWidth = 2560;
constexpr int kFlat = kStreams * kWidth;
constexpr int kRank = 320;
constexpr double kStreamBytes = 4.0 * (2 * kFlat + kWidth);  // Of a token's join.

// Residual streams and a workspace, for one op after another, as in a model.
class Inputs {
 public:
  Inputs(OpBench& bench, int tokens)
      : bench_(bench),
        streams_{floats(tokens, kFlat), floats(tokens, kStreams), floats(tokens, kWidth)},
        workspace_(bench.device().allocate(
            bench.device().workspace_bytes(GatedHcWorkspace{tokens, kWidth, kRank}))) {}

  Tensor floats(int rows, int cols) {
    const Buffer& memory =
        memory_.emplace_back(bench_.random_floats(static_cast<size_t>(rows) * cols));
    return {static_cast<float*>(memory.get()), rows, cols};
  }

  const HyperConnections& streams() const { return streams_; }
  void* workspace() const { return workspace_.get(); }

 private:
  OpBench& bench_;
  std::vector<Buffer> memory_;
  HyperConnections streams_;
  Buffer workspace_;
};

void bench_mix(OpBench& bench, TensorType type) {
  Device& device = bench.device();
  const std::vector<uint8_t> bytes = bench.random_weights({type, kRank + kStreams, kFlat});
  const HostMatrix down{type, kRank + kStreams, kFlat, bytes.data()};
  const HostMatrix up{type, kFlat, kRank, bytes.data()};
  const size_t weight_bytes = down.bytes() + up.bytes();
  std::vector<std::array<std::unique_ptr<Matrix>, 2>> copies(kUncachedBytes / weight_bytes + 1);
  for (auto& copy : copies) copy = {device.load_matrix({&down, 1}), device.load_matrix({&up, 1})};
  for (const int tokens : bench.token_counts()) {
    Inputs in(bench, tokens);
    const Norm norm{in.floats(1, kFlat).data, 1e-6F};
    const Buffer out = device.allocate(device.activation_bytes(tokens, kWidth));
    device.reserve(tokens);
    const bool decodes = tokens <= kMaxDecodeRows;
    device.set_phase(phase_for(tokens));
    const Work work{2.0 * tokens * kFlat * (2 * kRank + kStreams),
                    (kStreamBytes + 2.0 * kWidth) * tokens + static_cast<double>(weight_bytes)};
    bench.report(
        fmt::format("gated mix {}x{} {}, {} tokens", kStreams, kWidth, traits_of(type).name,
                    tokens),
        work, copies.size(), decodes, [&](size_t copy) {
          bench.device().run(GatedHcMixOp{in.streams(),
                                          {norm, copies[copy][0].get(), copies[copy][1].get()},
                                          in.workspace(),
                                          {out.get(), tokens, kWidth}});
        });
  }
}

void bench_ngrams(OpBench& bench, int tokens) {
  constexpr int kTaps = 4;
  Inputs in(bench, tokens);
  const Tensor projected = in.floats(tokens, kFlat + kWidth);
  const Norm norm{in.floats(kTaps, kFlat).data, 1e-6F};
  NgramLayer layer{.key = columns(projected, 0, kFlat),
                   .value = columns(projected, kFlat, kWidth),
                   .key_norm = norm,
                   .query_norm = norm,
                   .convolution_norm = norm,
                   .kernel = norm.weight,
                   .taps = kTaps,
                   .dilation = 3};
  layer.state.data = in.floats(layer.history(), kFlat).data;
  const int length = kPageTokens + tokens;
  const std::vector<int32_t> pages(length / kPageTokens + 1);
  const BatchSpan span{kPageTokens, tokens, pages};
  const auto batch = bench.device().create_batch({1, 1, 64}, {tokens, 1, length});
  bench.device().set_phase(tokens == 1 ? Phase::kDecode : Phase::kPrefill);
  batch->assign({&span, 1});
  const Work work{2.0 * tokens * kFlat * (kTaps + 4),
                  (kStreamBytes + 4.0 * projected.cols) * tokens};
  bench.report(fmt::format("n-gram layer {}x{}, {} tokens", kStreams, kWidth, tokens), work, 1,
               tokens == 1, [&](size_t /*copy*/) {
                 bench.device().run(NgramOp{in.streams(), layer, *batch, in.workspace()});
               });
}

}  // namespace

void bench_gated_hyper_connections(OpBench& bench) {
  for (const TensorType type : {TensorType::F16, TensorType::Q8_0}) bench_mix(bench, type);
  for (const int tokens : bench.token_counts()) bench_ngrams(bench, tokens);
}

}  // namespace tessera::op_bench
