#include "kernels/linear_attention/cpu/delta.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "kernels/device/cpu/cpu_device.h"

namespace tessera::cpu {
namespace {

constexpr int kSize = kDeltaHeadSize;
constexpr int kRunTokens = 8;  // A run ends at every multiple of this, and so at every checkpoint.
static_assert(kCheckpointTokens % kRunTokens == 0);

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

void convolve(const float* weights, const float* x, DeltaSteps::Tail& tail, float* out) {
  for (int col = 0; col < kSize; ++col, weights += kDeltaTaps) {
    float sum = weights[kDeltaTail] * x[col];
    for (int tap = 0; tap < kDeltaTail; ++tap) {
      sum += weights[tap] * tail[tap][col];
      tail[tap][col] = tap + 1 < kDeltaTail ? tail[tap + 1][col] : x[col];
    }
    out[col] = sum * sigmoid(sum);
  }
}

void advance(float* memory, std::span<const DeltaToken> tokens) {
  for (int col = 0; col < kSize; ++col) {
    float* column = memory + col / kDeltaStrip * kDeltaStrip * kSize + col % kDeltaStrip;
    for (const auto& [parts, rates, out] : tokens) {
      float recalled = 0;
      for (int i = 0; i < kSize; ++i) recalled += parts[kDeltaKey][i] * column[i * kDeltaStrip];
      const float update = rates.strength * (parts[kDeltaValue][col] - rates.decay * recalled);
      float answer = 0;
      for (int i = 0; i < kSize; ++i) {
        float& entry = column[i * kDeltaStrip];
        entry = rates.decay * entry + parts[kDeltaKey][i] * update;
        answer += parts[kDeltaQuery][i] * entry;
      }
      out[col] = answer;
    }
  }
}

void gate(DeltaNet::Gate gate, const float* z, float* out) {
  for (int col = 0; col < kSize; ++col)
    out[col] *= sigmoid(z[col]) * (gate == DeltaNet::Gate::kSilu ? z[col] : 1);
}

class CpuDelta {
 public:
  explicit CpuDelta(CpuDevice& device)
      : context_(device.context()),
        kernels_(device.kernels()),
        steps_(device.uses_simd() ? simd_delta_steps()
                                  : DeltaSteps{"delta/scalar", convolve, advance, gate}) {
    gains_[kDeltaQuery].fill(1.0F / kSize);
    gains_[kDeltaKey].fill(1 / std::sqrt(float{kSize}));
  }

  void run(const DeltaNetOp& op) {
    const auto& [net, inputs, state, batch, workspace, out] = op;
    context_.ran(steps_.name);
    const std::span<const PlacedSpan> spans = static_cast<const CpuBatch&>(batch).spans();
    const int heads = net.shape.value_heads;
    context_.pool.run(static_cast<int>(spans.size()) * heads, [&](int task, int /*thread*/) {
      run_span({net, inputs, dense(out), task % heads}, state, spans[task / heads]);
    });
  }

 private:
  struct Task {
    const DeltaNet& net;
    const DeltaInputs& inputs;
    Tensor out;
    int head;
  };

  void run_span(const Task& task, StateLayer layer, const PlacedSpan& span) const {
    DeltaHead& state = delta_head(layer, span.state, task.head);
    if (span.position == 0) std::memset(&state, 0, sizeof(state));
    auto checkpoint = span.checkpoints.begin();
    for (int done = 0; done < span.tokens;) {
      const int count =
          std::min(span.tokens - done, kRunTokens - (span.position + done) % kRunTokens);
      run_rows(task, state, span.row + done, count);
      done += count;
      if (checkpoint != span.checkpoints.end() && checkpoint->position == span.position + done)
        delta_head(layer, (checkpoint++)->state_slot, task.head) = state;
    }
  }

  void run_rows(const Task& task, DeltaHead& state, int first_row, int count) const {
    std::array<DeltaToken, kRunTokens> tokens;
    for (int i = 0; i < count; ++i) prepare(task, state, first_row + i, tokens[i]);
    steps_.advance(state.memory, std::span(tokens).first(count));
    for (int i = 0; i < count; ++i) {
      float* out = tokens[i].out;
      kernels_.normalise({out, kSize}, task.net.norm, out);
      steps_.gate(task.net.gate, task.inputs.z.row(first_row + i) + task.head * kSize, out);
    }
  }

  void prepare(const Task& task, DeltaHead& state, int row, DeltaToken& token) const {
    const auto& [net, inputs, out, head] = task;
    for (int part = 0; part < kDeltaParts; ++part) {
      const int column = conv_column(net, head, part);
      float* result = token.parts[part];
      steps_.convolve(net.conv + column * kDeltaTaps, inputs.qkv.row(row) + column,
                      state.tails[part], result);
      if (part != kDeltaValue)
        kernels_.normalise({result, kSize}, {gains_[part].data(), net.norm.eps / kSize}, result);
    }
    token.rates =
        delta_rates(net.decay_rate[head], inputs.alpha.row(row)[head] + net.decay_bias[head],
                    inputs.beta.row(row)[head]);
    token.out = row_of(out, row) + head * kSize;
  }

  Context& context_;
  const KernelSet& kernels_;
  DeltaSteps steps_;
  std::array<float, kSize> gains_[2] = {};  // Weights that make an RMS norm that of q, or of k.
};

}  // namespace

template <>
size_t workspace_size(const DeltaNetWorkspace& /*query*/) {
  return 0;
}

template <>
void execute(CpuDevice& device, const DeltaNetOp& op) {
  device.state<CpuDelta>().run(op);
}

}  // namespace tessera::cpu
