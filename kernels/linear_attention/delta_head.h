// One value head of a gated delta net: what the CPU and the GPU kernels share.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/device/host_device.h"
#include "kernels/linear_attention/ops.h"
#include "kernels/speculative/draft_log.h"

namespace tessera {

// A head's three causal convolutions, in the order of DeltaInputs::qkv.
enum DeltaPart : uint8_t { kDeltaQuery, kDeltaKey, kDeltaValue, kDeltaParts };

inline constexpr int kDeltaTail = kDeltaTaps - 1;

// Value heads that share a key head each keep a copy of its convolution state (the *tails*), so
// that none depends on another.
struct DeltaHead {
  float memory[kDeltaHeadSize * kDeltaHeadSize];         // S, in a device's own order.
  float tails[kDeltaParts][kDeltaTail][kDeltaHeadSize];  // The last inputs, the oldest first.
};
static_assert(sizeof(DeltaHead) == DeltaShape{1, 1}.state_bytes());

TESSERA_HOST_DEVICE inline DeltaHead& delta_head(StateLayer state, int block, int head) {
  return static_cast<DeltaHead*>(state_in(state, block))[head];
}

// Where a value head's part starts in qkv.
constexpr int conv_column(const DeltaNet& net, int head, int part) {
  return part * net.shape.key_width() +
         (part == kDeltaValue ? head : net.key_head(head)) * kDeltaHeadSize;
}

// How much of S a token keeps, and how much of its error it writes.
struct alignas(8) DeltaRates {
  float decay = 1;
  float strength = 0;
};

TESSERA_HOST_DEVICE inline DeltaRates delta_rates(float decay_rate, float biased_alpha,
                                                  float beta) {
  constexpr float kNegligible = -60;  // Subnormal products are slow on a CPU.
  const float softplus = fmaxf(biased_alpha, 0) + log1pf(expf(-fabsf(biased_alpha)));
  const float exponent = decay_rate * softplus;
  return {exponent < kNegligible ? 0 : expf(exponent), 1 / (1 + expf(-beta))};
}

// What one token gives a head.
struct DeltaRow {
  float inputs[kDeltaParts][kDeltaHeadSize];  // Before the convolution.
  DeltaRates rates;
};

// What a value head logs of a draft. The CPU replays `row`. A GPU needs its inputs only for the
// tails, as it also keeps the draft's whole effect: S = decay S + key updates^T.
struct alignas(16) DeltaDraft {
  float key[kDeltaHeadSize];
  float updates[kDeltaHeadSize];
  DeltaRow row;
};

// For each draft.
constexpr size_t delta_log_bytes(DeltaShape shape) {
  return sizeof(DeltaDraft) * shape.value_heads;
}

template <class Span>
TESSERA_HOST_DEVICE DeltaDraft& logged_draft(StateLayer state, DeltaShape shape, const Span& span,
                                             int draft, int head) {
  return static_cast<DeltaDraft*>(log_entry(state, span, draft, delta_log_bytes(shape)))[head];
}

}  // namespace tessera
