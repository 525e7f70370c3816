// Each slot's sampling settings, with the state that they keep on the device.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "kernels/device/device.h"
#include "runtime/pending_tokens.h"
#include "runtime/runner.h"

namespace tessera {

class SlotSamplers {
 public:
  SlotSamplers(Device& device, const RunnerLimits& limits);
  static size_t bytes(const RunnerLimits& limits);

  // Ordered with the device's ops, so the slot's previous sequence may still be in flight.
  void start(int slot, const Sampling& sampling, KnownTokens known);

  SampleRow sampling_row(int slot, int position) const;  // Chooses the token at `position`.
  SampleRow verifying_row(int slot, int drafts) const;   // See SampleRow::drafts.
  SampleRow scoring_row(int slot, Token known) const;

  void defer(int slot, const float* logits);
  SampleRow resume(const DeferredSample& sample, float* logits);  // Restores the deferred logits.

  const PendingTokens& pending() const { return pending_; }

 private:
  const float* set_bias(int slot, const Sampling& sampling);
  int32_t* set_counts(int slot, std::span<const Token> generated);
  int32_t* set_last_seen(int slot, std::span<const Token> tokens);

  Device& device_;
  size_t vocab_;
  std::vector<SampleRow> rows_;
  Buffer pending_memory_, bias_, counts_, last_seen_, deferred_, masks_;
  PendingTokens pending_;
};

}  // namespace tessera
