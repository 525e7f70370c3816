// Each slot's sampling settings, with the state that they keep on the device.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "kernels/device/device.h"
#include "runtime/pending_tokens.h"
#include "runtime/step_rows.h"

namespace tessera {

class SlotSamplers {
 public:
  SlotSamplers(Device& device, const RunnerLimits& limits);
  static size_t bytes(const RunnerLimits& limits);

  // Ordered with the device's ops, so the slot's previous sequence may still be in flight.
  void start(int slot, const Sampling& sampling, KnownTokens known);

  SampleRow row(const Choice& choice) const;

  void defer(const Choice& choice, const float* logits);
  // Restores the deferred logits.
  SampleRow resume(const Choice& choice, std::span<const uint32_t> allowed, float* logits);

  const PendingTokens& pending() const { return pending_; }

 private:
  size_t deferred_row(const Choice& choice) const;
  const float* set_bias(int slot, const Sampling& sampling);
  int32_t* set_counts(int slot, std::span<const Token> generated);
  int32_t* set_last_seen(int slot, std::span<const Token> tokens);
  void set_up_dry(int slot, const Sampling& sampling, std::span<const Token> tokens);

  Device& device_;
  size_t vocab_;
  std::vector<SampleRow> rows_;
  Buffer pending_memory_, bias_, counts_, last_seen_, dry_, deferred_, masks_;
  PendingTokens pending_;
};

}  // namespace tessera
