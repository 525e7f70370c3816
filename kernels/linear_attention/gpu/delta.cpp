#include "kernels/linear_attention/gpu/delta.h"

#include <algorithm>
#include <vector>

#include "kernels/device/gpu/gpu_device.h"

namespace tessera::gpu {

template <>
size_t workspace_size(const DeltaNetWorkspace& query) {
  return DeltaWorkspace::bytes(query.shape, query.rows);
}

template <>
void execute(GpuDevice& device, const DeltaNetOp& op) {
  const auto& [net, inputs, state, batch, workspace, out] = op;
  Stream& stream = device.stream();
  const DeltaKernels* kernels = device.kernels().delta;
  const BatchView& view = static_cast<const GpuBatch&>(batch).view();
  const Delta delta{net, inputs, state, view.spans, view.checkpoints, HalfRows::of(out)};
  if (kernels == nullptr || stream.decodes()) return step_delta(stream, delta, view.span_count);

  DeltaScan scan{delta, DeltaWorkspace::of(workspace, net.shape, out.rows), view.span_count};
  for (const SpanPlace& span : static_cast<const GpuBatch&>(batch).spans())
    scan.max_chunks =
        std::max(scan.max_chunks, ceil_div(span.position % kDeltaChunk + span.tokens, kDeltaChunk));
  kernels->scan(stream, scan);
  finish_delta(stream, delta);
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
  device.set_phase(Phase::kPrefill);
  for (const int position : {0, kTokens}) {
    const BatchSpan span{position, kTokens, pages};
    batch->assign({&span, 1});
    device.run(DeltaNetOp{net, inputs, {state.get()}, *batch, workspace.get(), out});
  }
  device.synchronize();
}

}  // namespace tessera::gpu
