// How many slots, step tokens and pages a model gets on a device. Arithmetic only.
#pragma once

#include <cstddef>
#include <string>

#include "models/cache_memory.h"
#include "models/load.h"
#include "models/runner.h"

namespace tessera {

inline bool is_gpu(const DeviceInfo& device) { return device.name != "cpu"; }

inline BatchLimits batch_limits(const RunnerLimits& limits) {
  return {limits.step_tokens, limits.slots, limits.context};
}

// The limits if memory were no object. fit_pool() can only lower them.
RunnerLimits wanted_limits(const ModelShape& shape, const RunnerOptions& options, bool gpu);

// Rows whose logits are held at once: enough for any step that only decodes.
int logit_rows(const RunnerLimits& limits, bool gpu);

// Bytes on one device.
struct MemoryBudget {
  std::string device;
  bool gpu = false;
  size_t free = 0;  // Before anything was loaded.
  size_t weights = 0;
  size_t working = 0;  // Everything else but the cache.
};

// Shrinks a default pool to the memory that is left, and gives windows and state their room, for
// which it may lower default slots and steps. Throws, saying how much is missing, if what is left
// is too little for the least defaults, or for what was asked for.
RunnerLimits fit_pool(RunnerLimits wanted, const ModelShape& shape, const RunnerOptions& options,
                      const MemoryBudget& memory);

}  // namespace tessera
