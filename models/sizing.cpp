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
constexpr int kLeastDefaultStep = 512;

// Unless flags ask for more, these take at most one part in so many of the memory for the cache.
constexpr int kSlotsShare = 3;  // The slots' own windows and state.
constexpr int kStepShare = 6;   // The window pages that a step writes.
constexpr int kSavesShare = 8;

constexpr int kSavesPerSlot = 8;
constexpr int kLeastSavedStates = 2;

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

// Sizes what comes on top of the pool, by shares of `room`.
RunnerLimits with_retention(RunnerLimits limits, int window, CacheBytes bytes,
                            const RunnerOptions& options, size_t room) {
  if (window == 0 && bytes.state == 0) return limits;
  const int pages_each = pages_in_window(std::min(window, limits.context));
  const size_t each = pages_each * bytes.window_page + bytes.state;
  const auto fitting = [&](int share, int least, int most) {
    return std::max(static_cast<int>(std::min<size_t>(room / share / each, most)), least);
  };
  if (options.slots == 0) limits.slots = fitting(kSlotsShare, 1, limits.slots);
  while (options.step_tokens == 0 &&
         limits.step_tokens / 2 >= std::max(kLeastDefaultStep, limits.slots) &&
         limits.step_tokens / kPageTokens * bytes.window_page > room / kStepShare)
    limits.step_tokens /= 2;
  limits.busy_step_tokens = std::min(limits.busy_step_tokens, limits.step_tokens);

  const int least = std::max(options.least_saves, bytes.state > 0 ? kLeastSavedStates : 0);
  const int saves =
      fitting(kSavesShare, least, std::min(kSavesPerSlot * limits.slots, limits.pages));
  limits.retention = {.window = window,
                      .window_pages = live_window_pages(window, batch_limits(limits)) +
                                      std::min(saves * pages_each, limits.pages),
                      .saved_states = bytes.state > 0 ? saves : 0};
  return limits;
}

size_t retained_bytes(const RunnerLimits& limits, CacheBytes bytes) {
  return limits.retention.window_pages * bytes.window_page +
         (limits.slots + limits.retention.saved_states) * bytes.state;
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
  const CacheBytes bytes = cache_bytes(shape, options);
  const size_t page_bytes = std::max<size_t>(bytes.page, 1);  // There may be no layer that appends.
  const size_t working = memory.working + (memory.gpu ? kGpuHeadroom : 0);
  const size_t least_pages = asked_for ? wanted.pages : std::min(wanted.pages, kLeastDefaultPages);
  const size_t pool = least_pages * page_bytes;
  const auto free_after = [&](size_t cache) {
    return memory.free - std::min(memory.free, memory.weights + working + cache);
  };
  wanted = with_retention(wanted, shape.window(), bytes, options,
                          free_after(pool) / (memory.gpu ? 1 : 2));
  const size_t retained = retained_bytes(wanted, bytes);
  const size_t room = free_after(retained);

  if (pool > room) {
    const size_t tokens_that_fit = room / page_bytes * kPageTokens;
    throw std::runtime_error(fmt::format(
        "the model does not fit on {}: {} is missing (weights {}, working memory {}, {}a cache of "
        "{} tokens {}; {} is free); {}",
        memory.device, format_bytes(memory.weights + working + retained + pool - memory.free),
        format_bytes(memory.weights), format_bytes(working),
        retained > 0
            ? fmt::format("windows and state for -np {} {}, ", wanted.slots, format_bytes(retained))
            : "",
        least_pages * kPageTokens, format_bytes(pool), format_bytes(memory.free),
        tokens_that_fit > 0 ? fmt::format("about -c {} would fit", tokens_that_fit)
                            : "try a smaller quantisation, or a lower -ub or -np"));
  }
  if (asked_for) return wanted;
  const size_t pages = std::clamp<size_t>(default_pool_bytes(room, memory.gpu) / page_bytes,
                                          least_pages, wanted.pages);
  return with_pool(wanted, static_cast<int>(pages) * kPageTokens);
}

}  // namespace tessera
