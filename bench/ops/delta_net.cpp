// One gated delta net of Qwen3.8, between its two GEMMs.
#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "bench/ops/op_bench.h"
#include "kernels/linear_attention/delta_head.h"

namespace tessera::op_bench {
namespace {

constexpr DeltaShape kShape{.key_heads = 16, .value_heads = 48};
constexpr int kAlpha = kShape.conv_width() + kShape.value_width();
constexpr int kCols = kAlpha + 2 * kShape.value_heads;
constexpr int kDepth = 1024;

// The recurrence takes three products with S. The state is read and written, and the result is f16.
Work work_of(int sequences, int rows) {
  return {
      6.0 * rows * kShape.value_width() * kDeltaHeadSize,
      rows * (4.0 * kCols + 2.0 * kShape.value_width()) + 2.0 * sequences * kShape.state_bytes()};
}

// With `accepted`, the spans are a token and its drafts, and so many of the last ones are replayed.
void bench_step(OpBench& bench, const DeltaNet& net, int sequences, int tokens,
                std::optional<int32_t> accepted = std::nullopt) {
  Device& device = bench.device();
  const int rows = sequences * tokens;
  const Work work = work_of(sequences, rows);
  const auto layers = static_cast<size_t>(2 * kUncachedBytes / work.bytes) + 1;
  const size_t block_bytes = layers * kShape.state_bytes();
  const Buffer states = bench.random_floats(sequences * block_bytes / sizeof(float));
  const Buffer projections = bench.random_floats(layers * rows * kCols);
  const Buffer workspace = device.allocate(device.workspace_bytes(DeltaNetWorkspace{kShape, rows}));
  const Buffer out = device.allocate(device.activation_bytes(rows, kShape.value_width()));

  const int drafts = accepted ? tokens - 1 : 0;
  const size_t log_bytes = std::max(drafts, 1) * delta_log_bytes(kShape);
  const Buffer logs = bench.random_floats(layers * sequences * log_bytes / sizeof(float));
  const Buffer verdict = device.allocate(sizeof(int32_t));
  if (accepted) device.upload(verdict.get(), &*accepted, sizeof(int32_t));
  const bool decodes = tokens == 1 || accepted;

  const std::vector<int32_t> pages((kDepth + tokens) / kPageTokens + 1);
  std::vector<BatchSpan> spans(sequences);
  for (int i = 0; i < sequences; ++i)
    spans[i] = {.position = kDepth,
                .tokens = tokens,
                .pages = pages,
                .state = i,
                .drafts = drafts,
                .accepted = accepted ? static_cast<const int32_t*>(verdict.get()) : nullptr};
  const auto batch = device.create_batch({1, 1, kDeltaHeadSize},
                                         {rows, sequences, kDepth + tokens, decodes ? rows : 0});
  device.set_phase(decodes ? Phase::kDecode : Phase::kPrefill);
  batch->assign(spans);
  bench.report(
      fmt::format("delta net, {} x {} tokens{}", sequences, tokens,
                  accepted ? fmt::format(", {} replayed", *accepted) : ""),
      work, layers, decodes, [&](size_t layer) {
        const Tensor x{static_cast<float*>(projections.get()) + layer * rows * kCols, rows, kCols};
        const DeltaInputs inputs{columns(x, 0, kShape.conv_width()),
                                 columns(x, kShape.conv_width(), kShape.value_width()),
                                 columns(x, kAlpha, kShape.value_heads),
                                 columns(x, kAlpha + kShape.value_heads, kShape.value_heads)};
        const StateLayer state{static_cast<uint8_t*>(states.get()) + layer * kShape.state_bytes(),
                               block_bytes, static_cast<uint8_t*>(logs.get()) + layer * log_bytes,
                               layers * log_bytes};
        device.run(DeltaNetOp{
            net, inputs, state, *batch, workspace.get(), {out.get(), rows, kShape.value_width()}});
      });
}

}  // namespace

void bench_delta(OpBench& bench) {
  const Buffer noise = bench.random_floats(size_t{kDeltaTaps} * kShape.conv_width());
  const std::vector<float> decay_rates(kShape.value_heads, -0.05F);
  const Buffer rates = bench.device().allocate(sizeof(float) * decay_rates.size());
  bench.device().upload(rates.get(), decay_rates.data(), sizeof(float) * decay_rates.size());
  const auto* weights = static_cast<const float*>(noise.get());
  const DeltaNet net{.shape = kShape,
                     .conv = weights,
                     .decay_rate = static_cast<const float*>(rates.get()),
                     .decay_bias = weights,
                     .norm = {weights, 1e-6F}};
  for (const int tokens : bench.token_counts()) bench_step(bench, net, 1, tokens);
  if (!bench.on_gpu()) return;
  for (const int sequences : {2, 8, 32}) bench_step(bench, net, sequences, 1);
  for (const int tokens : {4, 8})
    for (const int accepted : {0, 2}) bench_step(bench, net, 1, tokens, accepted);
  bench_step(bench, net, 8, 4, 2);
  bench_step(bench, net, 8, 256);
}

}  // namespace tessera::op_bench
