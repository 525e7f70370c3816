// How many slots, tokens a step and KV cache pages a model gets on its devices. Arithmetic only.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "models/step/cache_memory.h"
#include "runtime/load.h"
#include "runtime/runner.h"

namespace tessera {

inline constexpr int kMaxStepTokens = 1 << 16;

inline bool is_gpu(const std::string& device) { return device != "cpu"; }
inline bool is_gpu(const DeviceInfo& device) { return is_gpu(device.name); }

// The idle rows that pad a decode pass have a slot of their own, after the others.
inline BatchLimits batch_limits(const RunnerLimits& limits) {
  return {limits.step_tokens, limits.slots + 1, limits.context, limits.decode_rows()};
}

// The window pages that running sequences can hold, with their drafts in flight.
inline int live_window_pages(int window, const RunnerLimits& limits) {
  const int drafts = window > 0 ? limits.depth * limits.max_drafts : 0;
  return live_window_pages(window + drafts, BatchLimits{limits.step_tokens, limits.slots,
                                                        limits.context, limits.decode_rows()});
}

// The limits with unlimited memory. fit_pool() can only lower them.
RunnerLimits wanted_limits(const ModelShape& shape, const RunnerOptions& options, bool gpu);
RunnerLimits wanted_limits(const ModelShape& shape, const RunnerOptions& options,
                           const Placement& placement);

// Rows whose logits are held at once: enough for any step that only decodes.
int logit_rows(const RunnerLimits& limits, bool gpu);

// Bytes on one device.
struct MemoryBudget {
  std::string device;
  bool gpu = false;
  size_t free = 0;  // Before anything was loaded.
  size_t weights = 0;
  size_t working = 0;                     // Everything else but the KV cache.
  std::vector<LayerRange> layers;         // The layers whose KV cache it holds; if empty, all.
  std::vector<const ModelShape*> shards;  // In a tensor split, whose KV cache it holds instead.
  bool offloads = false;  // Each prefill pass then streams weights, however few its tokens.
};

// Shrinks a default KV cache to the memory that is left, and sizes the pools of sliding windows and
// recurrent state, for which it may lower the default slots and step size. Throws, saying how much
// is missing, if what is left is too little for the smallest defaults, or for what was asked for.
RunnerLimits fit_pool(RunnerLimits wanted, const ModelShape& shape, const RunnerOptions& options,
                      const std::vector<MemoryBudget>& memory);

// What may still be taken of a GPU's `free` memory once all else is allocated.
size_t spare_vram(size_t free, const RunnerLimits& limits, const ModelShape& shape,
                  const RunnerOptions& options);

// What each device lacks for fit_pool() to succeed, and the message with which it would fail.
std::vector<size_t> missing_bytes(const RunnerLimits& wanted, const ModelShape& shape,
                                  const RunnerOptions& options,
                                  const std::vector<MemoryBudget>& memory);
std::string describe_shortage(const RunnerLimits& wanted, const ModelShape& shape,
                              const RunnerOptions& options,
                              const std::vector<MemoryBudget>& memory);

}  // namespace tessera
