#include "kernels/linear_attention/gpu/delta.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "kernels/device/gpu/gpu_device.h"

namespace tessera::gpu {
namespace {

// For spans up to this long, the one recurrent kernel is faster than the chunked scan's three.
constexpr int kMaxStepped = 8;

}  // namespace

template <>
size_t workspace_size(const DeltaNetWorkspace& query) {
  return DeltaWorkspace::bytes(query.shape, query.rows);
}

template <>
void execute(GpuDevice& device, const DeltaNetOp& op) {
  const auto& [net, inputs, state, batch, workspace, out] = op;
  Stream& stream = device.stream();
  const DeltaKernels* kernels = device.is_invariant() ? nullptr : device.kernels().delta;
  const BatchView& view = static_cast<const GpuBatch&>(batch).view();
  const std::span<const SpanPlace> spans = static_cast<const GpuBatch&>(batch).spans();
  const int max_stepped = kernels != nullptr ? kMaxStepped : std::numeric_limits<int>::max();
  const Delta delta{net,         inputs,           state, view.spans, view.checkpoints,
                    max_stepped, HalfRows::of(out)};

  DeltaScan scan{delta, DeltaWorkspace::of(workspace, net.shape, out.rows)};
  int stepped = 0;
  for (int i = 0; i < view.span_count; ++i) {
    if (spans[i].tokens <= max_stepped) {
      stepped = i + 1;
      continue;
    }
    if (scan.span_count == 0) scan.first_span = i;
    scan.span_count = i + 1 - scan.first_span;
    scan.max_chunks = std::max(
        scan.max_chunks, ceil_div(spans[i].position % kDeltaChunk + spans[i].tokens, kDeltaChunk));
  }
  if (stepped > 0) step_delta(stream, delta, stepped);
  if (scan.span_count == 0) return;
  kernels->scan(stream, scan);
  finish_delta(stream, delta, view.rows);
}

// The second step starts within a chunk, from the state that the first left.
void test_delta_net(Device& device, const float* noise, Activations out) {
  constexpr DeltaShape kShape = kDeltaTestShape;
  constexpr int kTokens = kDeltaTestTokens;
  constexpr float kDecayRates[kShape.value_heads] = {0, -0.01F, -0.1F, -1};
  const Buffer rates = device.allocate(sizeof(kDecayRates));
  device.upload(rates.get(), kDecayRates, sizeof(kDecayRates));
  const DeltaNet net{.shape = kShape,
                     .conv = noise,
                     .decay_rate = static_cast<float*>(rates.get()),
                     .decay_bias = noise,
                     .norm = {noise, 1e-6F}};
  const auto first = [&](int cols) { return Slice{noise, kTokens, cols, kShape.conv_width()}; };
  const DeltaInputs inputs{first(kShape.conv_width()), first(kShape.value_width()),
                           first(kShape.value_heads), first(kShape.value_heads)};

  const Buffer state = device.allocate(kShape.state_bytes());
  const Buffer workspace =
      device.allocate(device.workspace_bytes(DeltaNetWorkspace{kShape, kTokens}));
  const std::vector<int32_t> pages(pages_for(2 * kTokens));
  const auto batch = device.create_batch({1, 1, kDeltaHeadSize}, {kTokens, 1, 2 * kTokens});
  for (const int position : {0, kTokens}) {
    const BatchSpan span{position, kTokens, pages};
    batch->assign({&span, 1});
    device.run(DeltaNetOp{net, inputs, {state.get()}, *batch, workspace.get(), out});
  }
  device.synchronize();
}

}  // namespace tessera::gpu
