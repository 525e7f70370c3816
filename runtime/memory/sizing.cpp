#include "runtime/memory/sizing.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <numeric>
#include <set>
#include <span>
#include <stdexcept>
#include <utility>

#include "models/step/pooling.h"
#include "runtime/decode_buckets.h"
#include "weights/file.h"

namespace tessera {
namespace {

constexpr int kMaxSlots = 1024;
constexpr int kMaxPoolTokens = 1 << 30;
constexpr int kMinDefaultPages = 512 / kPageTokens;
constexpr int kMinDefaultStep = 512;

// Divisors: unless flags ask for more, each use takes at most 1/n of the cache's memory.
struct Shares {
  int slots;  // The running sequences' windows and recurrent state.
  int checkpoints;
};
constexpr Shares kWindowShares{3, 8};
// A checkpoint shares no state with its slot, which needs about three checkpoints.
constexpr Shares kStateShares{10, 3};
constexpr int kStepShare = 6;  // The window pages that a step writes.

constexpr int kCheckpointsPerSlot = 8;
constexpr int kMinStateCheckpoints = 2;

// As Drafting::row_cost: most of a further row's experts are others, which must come from the host.
constexpr float kOffloadedExpertsRowCost = 0.6F;

constexpr size_t kMiB = size_t{1} << 20;
// VRAM for kernels that load on first use and the idle rows' page, and for each decode graph.
constexpr size_t kKernelBytes = 128 * kMiB;
constexpr size_t kGraphBytes = 4 * kMiB;
constexpr size_t kMinGpuHeadroom = 256 * kMiB;
constexpr size_t kLargestCpuPool = 4096 * kMiB;

struct Defaults {
  int slots;
  int step_tokens;
  int busy_step_tokens;
  int logit_rows;
  int contexts_per_slot;  // The largest useful KV cache. Beyond one, it only caches prefixes.
  float row_cost;         // See Drafting.
};

constexpr Defaults defaults_for(bool gpu) {
  return gpu ? Defaults{32, 4096, 1024, 128, 4, 0.025F} : Defaults{8, 512, 128, 64, 1, 0.25F};
}

void check_range(const char* flag, int value, int most) {
  if (value < 0 || value > most)
    throw std::runtime_error(fmt::format("{} must be from 1 to {}, not {}", flag, most, value));
}

RunnerLimits with_pool(RunnerLimits limits, int tokens) {
  limits.pages = pages_for(tokens);
  limits.context = std::min(limits.context, tokens);
  limits.step_tokens = std::max({std::min(limits.step_tokens, tokens), limits.slots,
                                 limits.chunk_alignment, limits.bidirectional_image_tokens});
  limits.busy_step_tokens = std::clamp(limits.busy_step_tokens, limits.slots, limits.step_tokens);
  return limits;
}

// Of a model that embeds or ranks. A step packs prompts up to busy_step_tokens, which on a CPU
// keeps its activations in cache, and is larger only for one prompt that cannot be cut.
RunnerLimits pooling_limits(const ModelShape& shape, const RunnerOptions& options, bool gpu) {
  constexpr int kLongestWholePrompt = 8192;  // Unless -ub is more: the workspace grows with it.
  const int packed = options.step_tokens > 0 ? options.step_tokens : gpu ? 8192 : 512;
  RunnerLimits limits{.vocab = shape.vocab,
                      .context = shape.context,
                      .slots = options.slots > 0 ? options.slots : std::min(gpu ? 256 : 64, packed),
                      .step_tokens = packed,
                      .busy_step_tokens = packed,
                      .depth = 2,
                      .pooler = shape.pooler};
  if (options.pool_tokens > 0) limits.context = std::min(limits.context, options.pool_tokens);
  if (needs_whole_prompts(shape.pooler)) {
    limits.context = std::min(limits.context, std::max(packed, kLongestWholePrompt));
    limits.step_tokens = std::max(packed, limits.context);
  }
  // An encoder's pool is only workspace, so -c need not bound it. A prompt wastes half a page.
  const bool given = options.pool_tokens > 0 && !shape.pooler.bidirectional;
  const int in_flight = limits.depth * (packed + limits.slots * kPageTokens / 2);
  return with_pool(limits, given ? options.pool_tokens : std::max(limits.context, in_flight));
}

// The KV cache takes all spare VRAM but what a desktop may want, unless that leaves it less than
// `useful` bytes. The host's memory is shared with much else, also where a GPU draws on it. Beside
// other models it takes half.
size_t default_pool_bytes(size_t spare, size_t useful, bool gpu, const RunnerOptions& options) {
  if (!gpu) return std::min(spare / 2, kLargestCpuPool);
  const size_t share =
      options.unified_memory ? spare / 4 : spare - std::min(spare, options.spared_vram());
  return std::max(options.shares_devices ? share / 2 : share, std::min(spare, useful));
}

CacheBytes cache_bytes_on(const MemoryBudget& device, const ModelShape& shape, CacheTypes types) {
  if (device.layers.empty() && device.shards.empty()) return cache_bytes(shape, types);
  CacheBytes total;
  for (const ModelShape* shard : device.shards) total += cache_bytes(*shard, types);
  for (const LayerRange layers : device.layers) total += cache_bytes(shape, types, layers);
  return total;
}

// A drafter has graphs to follow each pass and to draft, which are as much smaller as it is.
size_t count_graphs(const RunnerLimits& limits, const ModelShape& shape) {
  const size_t plain = Buckets(limits, false).all().size();
  const size_t own = plain + Buckets(limits, true).all().size();
  const int draft_layers = shape.drafter != nullptr ? shape.drafter->layer_count() : 0;
  return own + (own + 2 * plain) * draft_layers / shape.layer_count();
}

size_t gpu_headroom(size_t graphs) {
  return std::max(kMinGpuHeadroom, kKernelBytes + graphs * kGraphBytes);
}

int max_drafts(const ModelShape& shape, const SpeculationOptions& options) {
  constexpr int kLoggedDrafts = 7;  // With recurrent state, each takes memory in every slot.
  if (!options.lookup && shape.drafter == nullptr) return 0;
  const int by_default = cache_bytes(shape).draft_log > 0 ? kLoggedDrafts : kMaxDrafts;
  return std::min(options.max_drafts.value_or(std::max(by_default, options.min_drafts + 1)),
                  kMaxDrafts);
}

// One device's memory, as the cache sees it.
struct Account {
  const MemoryBudget& memory;
  CacheBytes bytes;
  size_t graphs = 0;
  size_t vision = 0;

  size_t working() const {
    return memory.working + vision + (memory.gpu ? gpu_headroom(graphs) : 0);
  }
  size_t free_after(size_t cache) const {
    return memory.free - std::min(memory.free, memory.weights + working() + cache);
  }
  size_t for_drafts(const RunnerLimits& limits) const {  // In each slot.
    return limits.max_drafts * bytes.draft_log + bytes.draft_state;
  }
  size_t retained(const RunnerLimits& limits) const {
    const int idle = memory.gpu && needs_padding(limits) ? 1 : 0;
    return (limits.retention.window_pages + idle) * bytes.window_page +
           (limits.slots + limits.retention.checkpoint_slots + idle) * bytes.state +
           limits.slots * for_drafts(limits);
  }
};

// Sizes the smallest KV cache, and the windows, state and checkpoints on top of it. Every device
// has the same number of each.
class Sizing {
 public:
  Sizing(const RunnerLimits& wanted, const ModelShape& shape, const RunnerOptions& options,
         const std::vector<MemoryBudget>& memory)
      : options_(options),
        limits_(wanted),
        least_pages_(options.pool_tokens > 0 ? wanted.pages
                                             : std::min(wanted.pages, kMinDefaultPages)) {
    for (const MemoryBudget& own : memory)
      accounts_.push_back(
          {own, cache_bytes_on(own, shape, options.cache_types()), count_graphs(wanted, shape)});
    accounts_.front().vision = options.vision.reserved_bytes;
    add_retention(shape.window(), cache_bytes(shape, options.cache_types()));
  }

  std::vector<size_t> missing() const {
    std::vector<size_t> bytes;
    for (const Account& own : accounts_) {
      const size_t needed = own.memory.weights + own.working() + own.retained(limits_) + pool(own);
      bytes.push_back(needed - std::min(needed, own.memory.free));
    }
    return bytes;
  }

  // The limits with the largest KV cache that fits. Nothing may be missing().
  RunnerLimits limits() const {
    if (options_.pool_tokens > 0) return limits_;
    size_t pages = limits_.pages;
    for (const Account& own : accounts_) {
      const size_t spare = default_pool_bytes(own.free_after(own.retained(limits_)),
                                              pages_for(options_.fit_tokens) * own.bytes.page,
                                              own.memory.gpu, options_);
      if (own.bytes.page > 0) pages = std::min(pages, spare / own.bytes.page);
    }
    return with_pool(limits_, std::max(static_cast<int>(pages), least_pages_) * kPageTokens);
  }

  std::string shortage() const {
    std::vector<std::string> names;
    size_t weights = 0, working = 0, retained = 0, cache = 0, free = 0;
    size_t pages_that_fit = least_pages_;
    for (const Account& own : accounts_) {
      names.push_back(own.memory.device);
      weights += own.memory.weights;
      working += own.working() - own.vision;
      retained += own.retained(limits_);
      cache += pool(own);
      free += own.memory.free;
      pages_that_fit = std::min(pages_that_fit, own.free_after(own.retained(limits_)) /
                                                    std::max<size_t>(own.bytes.page, 1));
    }
    const std::vector<size_t> lacking = missing();
    const size_t vision = accounts_.front().vision;
    return fmt::format(
        "the model does not fit on {}: {} is missing (weights {}, working memory {}, {}{}a cache "
        "of "
        "{} tokens {}; {} is free); {}",
        fmt::join(names, " and "), format_bytes(std::reduce(lacking.begin(), lacking.end())),
        format_bytes(weights), format_bytes(working),
        vision > 0 ? fmt::format("the vision encoder {}, ", format_bytes(vision)) : "",
        retained > 0 ? fmt::format("windows and state for -np {} {}, ", limits_.slots,
                                   format_bytes(retained))
                     : "",
        least_pages_ * kPageTokens, format_bytes(cache), format_bytes(free),
        pages_that_fit > 0 ? fmt::format("about -c {} would fit", pages_that_fit * kPageTokens)
                           : "try a smaller quantisation, or a lower -ub or -np");
  }

 private:
  size_t pool(const Account& own) const { return least_pages_ * own.bytes.page; }

  // How many times this many window pages and states fit in 1/`share` of every device's spare
  // memory.
  size_t fitting(int share, int window_pages, int states) const {
    size_t count = std::numeric_limits<size_t>::max();
    for (const Account& own : accounts_) {
      const size_t spare = own.free_after(pool(own)) / (own.memory.gpu ? 1 : 2);
      const size_t each = window_pages * own.bytes.window_page + states * own.bytes.state;
      if (each > 0) count = std::min(count, spare / share / each);
    }
    return count;
  }

  // How many checkpoints of `each` bytes to keep, if the default share holds `by_default`.
  int count_checkpoints(size_t each, size_t by_default, int least) const {
    const bool budgeted = options_.checkpoint_mib > 0;
    const size_t affordable = budgeted ? options_.checkpoint_mib * kMiB / each : by_default;
    if (budgeted && std::cmp_less(affordable, least))
      throw std::runtime_error(
          fmt::format("--checkpoint-memory must be at least {} for this model, which needs {} "
                      "checkpoints of {}",
                      (least * each + kMiB - 1) / kMiB, least, format_bytes(each)));
    const size_t per_slot =
        options_.checkpoints_per_slot.value_or(budgeted ? limits_.pages : kCheckpointsPerSlot);
    const size_t useful = std::min<size_t>(per_slot * limits_.slots, limits_.pages);
    return std::max(static_cast<int>(std::min(affordable, useful)), least);
  }

  void add_retention(int window, const CacheBytes& bytes) {
    const bool has_state = bytes.state > 0;
    if (window == 0 && !has_state) return;
    const int pages_each = pages_in_window(std::min(window, limits_.context));
    const Shares shares = window > 0 ? kWindowShares : kStateShares;
    // The drafts' logs are left out, so that speculation takes from the KV cache and costs no slot.
    if (options_.slots == 0)
      limits_.slots = static_cast<int>(
          std::clamp<size_t>(fitting(shares.slots, pages_each, 1), 1, limits_.slots));
    const int step_share = accounts_.front().memory.offloads ? 1 : kStepShare;
    while (options_.step_tokens == 0 && !needs_whole_prompts(limits_.pooler) &&
           limits_.step_tokens / 2 >=
               std::max({kMinDefaultStep, limits_.slots, limits_.bidirectional_image_tokens}) &&
           fitting(step_share, limits_.step_tokens / kPageTokens, 0) == 0)
      limits_.step_tokens /= 2;
    limits_.busy_step_tokens = std::min(limits_.busy_step_tokens, limits_.step_tokens);

    const int least = std::max(options_.min_checkpoints, has_state ? kMinStateCheckpoints : 0);
    const int checkpoints = count_checkpoints(pages_each * bytes.window_page + bytes.state,
                                              fitting(shares.checkpoints, pages_each, 1), least);
    limits_.retention = {.window = window,
                         .window_pages = live_window_pages(window, limits_) +
                                         std::min(checkpoints * pages_each, limits_.pages),
                         .checkpoint_slots = has_state ? checkpoints : 0};
  }

  const RunnerOptions& options_;
  RunnerLimits limits_;
  int least_pages_;
  std::vector<Account> accounts_;
};

}  // namespace

RunnerLimits wanted_limits(const ModelShape& shape, const RunnerOptions& options, bool gpu) {
  check_range("-np", options.slots, kMaxSlots);
  check_range("-ub", options.step_tokens, kMaxStepTokens);
  check_range("-c", options.pool_tokens, kMaxPoolTokens);
  if (pools(shape.pooler)) return pooling_limits(shape, options, gpu);
  const Defaults defaults = defaults_for(gpu);
  const int step_tokens = options.step_tokens > 0 ? options.step_tokens : defaults.step_tokens;
  const int slots = options.slots > 0 ? options.slots : std::min(defaults.slots, step_tokens);
  const auto useful_tokens = static_cast<int>(std::min<int64_t>(
      int64_t{shape.context} * slots * defaults.contexts_per_slot, kMaxPoolTokens));
  const SpeculationOptions& speculation = options.speculation;
  const bool shortlist =
      shape.drafter != nullptr && 3 * speculation.frequent_tokens <= 2 * shape.vocab;
  return with_pool(
      {.vocab = shape.vocab,
       .context = shape.context,
       .slots = slots,
       .step_tokens = step_tokens,
       .busy_step_tokens = defaults.busy_step_tokens,
       .depth = 2,
       .max_drafts = max_drafts(shape, speculation),
       .prompts_reuse_replies = options.prompts_reuse_replies,
       .drafting = {.lookup = speculation.lookup,
                    .neural = shape.drafter != nullptr,
                    .min_drafts = speculation.min_drafts,
                    .min_probability = speculation.min_probability,
                    .frequent_tokens = shortlist ? speculation.frequent_tokens : 0,
                    .row_cost = defaults.row_cost,
                    .block_drafts =
                        shape.drafter != nullptr ? shape.drafter->role.block_drafts : 0},
       .bidirectional_image_tokens = options.vision.bidirectional_tokens},
      options.pool_tokens > 0 ? options.pool_tokens : useful_tokens);
}

// With a CPU among the devices, the CPU's defaults apply. Stages on one GPU share its bandwidth, so
// nothing is gained by running their steps at once.
RunnerLimits wanted_limits(const ModelShape& shape, const RunnerOptions& options,
                           const Placement& placement) {
  const auto on_gpu = [](const Placement::Row& row) { return is_gpu(row.device); };
  RunnerLimits limits = wanted_limits(shape, options, std::ranges::all_of(placement.rows, on_gpu));
  limits.depth = placement.stages() + 1;
  if (!placement.offloaded.expert_layers.empty())
    limits.drafting.row_cost = kOffloadedExpertsRowCost;
  std::set<std::string> gpus;
  limits.concurrent_steps = 0;
  for (const Placement::Row& row : std::span(placement.rows).first(placement.stages()))
    if (!on_gpu(row) || gpus.insert(row.device).second) ++limits.concurrent_steps;
  return limits;
}

int logit_rows(const RunnerLimits& limits, bool gpu) {
  return std::clamp(defaults_for(gpu).logit_rows, limits.verify_rows(), limits.step_tokens);
}

RunnerLimits fit_pool(RunnerLimits wanted, const ModelShape& shape, const RunnerOptions& options,
                      const std::vector<MemoryBudget>& memory) {
  const Sizing sizing(wanted, shape, options, memory);
  if (std::ranges::max(sizing.missing()) > 0) throw std::runtime_error(sizing.shortage());
  return sizing.limits();
}

size_t spare_vram(size_t free, const RunnerLimits& limits, const ModelShape& shape,
                  const RunnerOptions& options) {
  return free - std::min(free, gpu_headroom(count_graphs(limits, shape)) + options.spared_vram());
}

std::vector<size_t> missing_bytes(const RunnerLimits& wanted, const ModelShape& shape,
                                  const RunnerOptions& options,
                                  const std::vector<MemoryBudget>& memory) {
  return Sizing(wanted, shape, options, memory).missing();
}

std::string describe_shortage(const RunnerLimits& wanted, const ModelShape& shape,
                              const RunnerOptions& options,
                              const std::vector<MemoryBudget>& memory) {
  return Sizing(wanted, shape, options, memory).shortage();
}

}  // namespace tessera
