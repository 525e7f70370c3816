#include "models/sizing.h"

#include <algorithm>
#include <cstdint>
#include <stdexcept>

#include "weights/file.h"

namespace tessera {
namespace {

constexpr int kStepsInFlight = 2;
constexpr int kMostSlots = 1024;
constexpr int kMostStepTokens = 1 << 16;
constexpr int kMostPoolTokens = 1 << 30;
constexpr int kLeastDefaultPages = 512 / kPageTokens;

constexpr size_t kMiB = size_t{1} << 20;
constexpr size_t kGpuHeadroom = 256 * kMiB;  // For graphs, and kernels that load on first use.
constexpr size_t kLargestCpuPool = 4096 * kMiB;

struct Defaults {
  int slots;
  int step_tokens;
  int busy_step_tokens;
  int logit_rows;
  int contexts_per_slot;  // The largest pool worth having. Beyond one, it only keeps prefixes.
};

constexpr Defaults defaults_for(bool gpu) {
  return gpu ? Defaults{32, 4096, 1024, 256, 4} : Defaults{8, 512, 128, 64, 1};
}

void check_range(const char* flag, int value, int most) {
  if (value < 0 || value > most)
    throw std::runtime_error(fmt::format("{} must be from 1 to {}, not {}", flag, most, value));
}

RunnerLimits with_pool(RunnerLimits limits, int tokens) {
  limits.pages = (tokens + kPageTokens - 1) / kPageTokens;
  limits.context = std::min(limits.context, tokens);
  limits.step_tokens = std::max(std::min(limits.step_tokens, tokens), limits.slots);
  limits.busy_step_tokens = std::clamp(limits.busy_step_tokens, limits.slots, limits.step_tokens);
  return limits;
}

// A GPU is ours but for a margin, which a desktop may want. The host's memory is shared.
size_t default_pool_bytes(size_t room, bool gpu) {
  return gpu ? room - room / 16 : std::min(room / 2, kLargestCpuPool);
}

}  // namespace

RunnerLimits wanted_limits(const ModelShape& shape, const RunnerOptions& options, bool gpu) {
  check_range("-np", options.slots, kMostSlots);
  check_range("-ub", options.step_tokens, kMostStepTokens);
  check_range("-c", options.pool_tokens, kMostPoolTokens);
  const Defaults defaults = defaults_for(gpu);
  const int step_tokens = options.step_tokens > 0 ? options.step_tokens : defaults.step_tokens;
  const int slots = options.slots > 0 ? options.slots : std::min(defaults.slots, step_tokens);
  const auto useful_tokens = static_cast<int>(std::min<int64_t>(
      int64_t{shape.context} * slots * defaults.contexts_per_slot, kMostPoolTokens));
  return with_pool({.vocab = shape.vocab,
                    .context = shape.context,
                    .slots = slots,
                    .step_tokens = step_tokens,
                    .busy_step_tokens = defaults.busy_step_tokens,
                    .depth = kStepsInFlight},
                   options.pool_tokens > 0 ? options.pool_tokens : useful_tokens);
}

int logit_rows(const RunnerLimits& limits, bool gpu) {
  return std::clamp(defaults_for(gpu).logit_rows, limits.slots, limits.step_tokens);
}

RunnerLimits fit_pool(RunnerLimits wanted, const ModelShape& shape, const RunnerOptions& options,
                      const MemoryBudget& memory) {
  const bool asked_for = options.pool_tokens > 0;
  const size_t page_bytes =
      cache_bytes(shape, options).page + cache_bytes(shape, options).window_page;
  const size_t working = memory.working + (memory.gpu ? kGpuHeadroom : 0);
  const size_t room = memory.free - std::min(memory.free, memory.weights + working);
  const size_t least_pages = asked_for ? wanted.pages : std::min(wanted.pages, kLeastDefaultPages);

  if (const size_t pool = least_pages * page_bytes; pool > room) {
    const size_t tokens_that_fit = room / page_bytes * kPageTokens;
    throw std::runtime_error(fmt::format(
        "the model does not fit on {}: {} is missing (weights {}, working memory {}, a cache of {} "
        "tokens {}; {} is free); {}",
        memory.device, format_bytes(memory.weights + working + pool - memory.free),
        format_bytes(memory.weights), format_bytes(working), least_pages * kPageTokens,
        format_bytes(pool), format_bytes(memory.free),
        tokens_that_fit > 0 ? fmt::format("about -c {} would fit", tokens_that_fit)
                            : "try a smaller quantisation, or a lower -ub or -np"));
  }
  if (asked_for) return wanted;
  const size_t pages = std::clamp<size_t>(default_pool_bytes(room, memory.gpu) / page_bytes,
                                          least_pages, wanted.pages);
  return with_pool(wanted, static_cast<int>(pages) * kPageTokens);
}

}  // namespace tessera
