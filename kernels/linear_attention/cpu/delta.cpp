#include "kernels/linear_attention/cpu/delta.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <vector>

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
    if (state.log != nullptr) copies_.resize(context_.pool.threads());
    context_.pool.run(static_cast<int>(spans.size()) * heads, [&](int task, int thread) {
      const Task own{net, inputs, dense(out), state, spans[task / heads], task % heads};
      DeltaHead& head = delta_head(state, own.span.state, own.head);
      if (own.span.position == 0) std::memset(&head, 0, sizeof(head));
      replay_accepted(own, head);
      run_tokens(own, head, 0, certain_tokens(own.span));
      if (own.span.drafts == 0) return;
      copies_[thread] = head;
      run_tokens(own, copies_[thread], certain_tokens(own.span), own.span.tokens);
    });
  }

 private:
  struct Task {
    const DeltaNet& net;
    const DeltaInputs& inputs;
    Tensor out;
    StateLayer layer;
    const PlacedSpan& span;
    int head;

    DeltaRow& logged(int draft) const {
      return logged_draft(layer, net.shape, span, draft, head).row;
    }
  };

  void replay_accepted(const Task& task, DeltaHead& state) const {
    std::array<DeltaToken, kMaxDrafts> tokens;
    std::array<float, kSize> unused;
    const int count = task.span.accepted_drafts;
    for (int i = 0; i < count; ++i) prepare(task, state, task.logged(i), unused.data(), tokens[i]);
    if (count > 0) steps_.advance(state.memory, std::span(tokens).first(count));
  }

  void run_tokens(const Task& task, DeltaHead& state, int begin, int end) const {
    const PlacedSpan& span = task.span;
    auto checkpoint = span.checkpoints.begin();
    for (int done = begin; done < end;) {
      const int count = std::min(end - done, kRunTokens - (span.position + done) % kRunTokens);
      run_together(task, state, done, count);
      done += count;
      if (checkpoint != span.checkpoints.end() && checkpoint->position == span.position + done)
        delta_head(task.layer, (checkpoint++)->state_slot, task.head) = state;
    }
  }

  void run_together(const Task& task, DeltaHead& state, int first, int count) const {
    const int first_row = task.span.row + first;
    std::array<DeltaToken, kRunTokens> tokens;
    for (int i = 0; i < count; ++i) {
      const DeltaRow inputs = inputs_of(task, first_row + i);
      if (const int draft = first + i - certain_tokens(task.span); draft >= 0)
        task.logged(draft) = inputs;
      prepare(task, state, inputs, row_of(task.out, first_row + i) + task.head * kSize, tokens[i]);
    }
    steps_.advance(state.memory, std::span(tokens).first(count));
    for (int i = 0; i < count; ++i) {
      float* out = tokens[i].out;
      kernels_.normalise({out, kSize}, task.net.norm, out);
      steps_.gate(task.net.gate, task.inputs.z.row(first_row + i) + task.head * kSize, out);
    }
  }

  static DeltaRow inputs_of(const Task& task, int row) {
    const auto& [net, inputs, out, layer, span, head] = task;
    DeltaRow own;
    for (int part = 0; part < kDeltaParts; ++part)
      std::copy_n(inputs.qkv.row(row) + conv_column(net, head, part), kSize, own.inputs[part]);
    own.rates =
        delta_rates(net.decay_rate[head], inputs.alpha.row(row)[head] + net.decay_bias[head],
                    inputs.beta.row(row)[head]);
    return own;
  }

  void prepare(const Task& task, DeltaHead& state, const DeltaRow& from, float* out,
               DeltaToken& token) const {
    const DeltaNet& net = task.net;
    for (int part = 0; part < kDeltaParts; ++part) {
      float* result = token.parts[part];
      steps_.convolve(net.conv + conv_column(net, task.head, part) * kDeltaTaps, from.inputs[part],
                      state.tails[part], result);
      if (part != kDeltaValue)
        kernels_.normalise({result, kSize}, {gains_[part].data(), net.norm.eps / kSize}, result);
    }
    token.rates = from.rates;
    token.out = out;
  }

  Context& context_;
  const KernelSet& kernels_;
  DeltaSteps steps_;
  std::array<float, kSize> gains_[2] = {};  // Weights that make an RMS norm that of q, or of k.
  std::vector<DeltaHead> copies_;           // For each thread: the state that drafts advance.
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
