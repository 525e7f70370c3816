// DeltaNetOp on the CPU: the recurrence itself, a task for each span and value head.
#pragma once

#include <span>

#include "kernels/device/cpu/kernel_set.h"
#include "kernels/linear_attention/delta_head.h"

namespace tessera::cpu {

// S is [strip, key, kDeltaStrip values]. A strip stays in L1 while a run of tokens passes.
inline constexpr int kDeltaStrip = 32;

struct DeltaToken {
  float parts[kDeltaParts][kDeltaHeadSize];
  DeltaRates rates;
  float* out;
};

// The steps that have a scalar and a SIMD version, each on one head.
struct DeltaSteps {
  using Tail = float[kDeltaTail][kDeltaHeadSize];

  const char* name;
  // out = silu(conv(tail, x)). Then x joins the tail.
  void (*convolve)(const float* weights, const float* x, Tail& tail, float* out);
  // Updates S, and gives each token S^T q.
  void (*advance)(float* memory, std::span<const DeltaToken> tokens);
  void (*gate)(DeltaNet::Gate gate, const float* z, float* out);  // out *= gate(z)
};

DeltaSteps simd_delta_steps();

}  // namespace tessera::cpu
