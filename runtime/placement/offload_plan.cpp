#include "runtime/placement/offload_plan.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <ranges>
#include <tuple>
#include <vector>

#include "weights/file.h"

namespace tessera {
namespace {

constexpr size_t kMiB = size_t{1} << 20;
constexpr size_t kHostHeadroom = 1024 * kMiB;
constexpr const char* kAmpleCard = "";  // It stands in for the first, until that offloads.

// What a plan leaves of the VRAM, beyond the least that would run.
struct Slack {
  int pool_tokens = 0;  // Unless -c is given.
  size_t bytes = 0;
};

// How many of the numbers from 0 to `count` - 1 pass `holds`, which is true of the first ones.
template <class Holds>
int count_while(int count, const Holds& holds) {
  const auto numbers = std::views::iota(0, count);
  return static_cast<int>(std::ranges::partition_point(numbers, holds) - numbers.begin());
}

// Orders layers so that any first few are spread evenly, and their copies hide behind the others.
double spread(int layer) { return std::fmod(layer * std::numbers::phi, 1); }

class OffloadPlanner {
 public:
  OffloadPlanner(const Footprint& model, const RunnerOptions& options, const Machine& machine,
                 const std::string& gpu)
      : model_(model),
        options_(options),
        machine_(machine),
        rows_{{gpu, {0, model.shape.layer_count()}}} {}

  // Gives `gpu` as many of the first card's last layers as it can hold whole, short of any that a
  // flag offloads.
  void add_stage(const std::string& gpu) {
    const int end = rows_.front().layers.end;
    const Offloaded named = named_by_flags();
    std::vector<int> cuts = model_.shape.pipeline_cuts();
    std::erase_if(cuts, [&](int cut) {
      return cut >= end || named.expert_layers.lower_bound(cut) != named.expert_layers.end();
    });
    const auto cut = std::ranges::partition_point(cuts, [&](int first) {
      Placement stages{{{kAmpleCard, {0, first}}, {gpu, {first, end}}}};
      stages.rows.insert(stages.rows.end(), rows_.begin() + 1, rows_.end());
      return !fits(stages, ample());
    });
    if (cut == cuts.end()) return;
    rows_.front().layers.end = *cut;
    rows_.insert(rows_.begin() + 1, {gpu, {*cut, end}});
  }

  std::optional<Placement> plan() const {
    const Offloaded named = named_by_flags();
    const bool automatic = named.empty() && !options_.gpu_layers && options_.fit;
    for (const Slack slack : {ample(), modest(), Slack{}}) {
      Offloaded offloaded = automatic ? least_that_fits(slack) : named;
      if (offloaded.empty()) break;
      if (!fits(offloaded, slack) || !fits_on_host(offloaded)) continue;
      offloaded.expert_cache = largest_cache(offloaded, slack);
      return placement(offloaded);
    }
    return std::nullopt;
  }

  Slack modest() const { return {options_.fit_tokens, options_.spared_vram()}; }

  bool fits(const Offloaded& offloaded, Slack slack) const {
    return fits(placement(offloaded), slack);
  }

 private:
  bool fits(const Placement& stages, Slack slack) const {
    RunnerOptions options = options_;
    if (options.pool_tokens == 0)
      options.pool_tokens = std::min(model_.shape.context, slack.pool_tokens);
    const RunnerLimits limits = wanted_limits(model_.shape, options, stages);
    // The expert cache must not grow at the cost of the step.
    if (!stages.offloaded.empty() && slack.pool_tokens > 0)
      options.step_tokens = limits.step_tokens;
    std::vector<size_t> free(stages.rows.size());
    std::ranges::transform(stages.rows, free.begin(), [&](const Placement::Row& row) {
      return row.device == kAmpleCard ? SIZE_MAX / 2 : machine_.free_memory(row.device);
    });
    std::vector<MemoryBudget> memory = model_.budgets(stages, limits, free);
    for (MemoryBudget& own : memory) own.working += slack.bytes;
    return std::ranges::max(missing_bytes(limits, model_.shape, options, memory)) == 0;
  }

  // Where no flag fixes them, slots, checkpoints and more of a KV cache get a share too.
  Slack ample() const {
    constexpr size_t kDefaultsShare = 8;
    const CacheBytes bytes = cache_bytes(model_.shape);
    const bool sized =
        options_.pool_tokens > 0 && (options_.slots > 0 || bytes.state + bytes.window_page == 0);
    return {std::max(kAmplePoolTokens, options_.fit_tokens),
            options_.spared_vram() +
                (sized ? 0 : machine_.free_memory(rows_.front().device) / kDefaultsShare)};
  }

  Placement placement(const Offloaded& offloaded) const {
    return {.rows = rows_, .offloaded = offloaded};
  }

  bool fits_on_host(const Offloaded& offloaded) const {
    return model_.bytes_of(offloaded).host + kHostHeadroom <= machine_.free_memory("cpu");
  }

  std::vector<int> expert_layers() const {
    std::vector<int> layers;
    for (int layer = 0; layer < rows_.front().layers.end; ++layer)
      if (model_.weights.layers[layer].offloaded_expert_bytes > 0) layers.push_back(layer);
    std::ranges::sort(layers, {}, spread);
    return layers;
  }

  // Embeddings come first, as a token reads one row of each. The largest matrices follow, which
  // need the fewest exchanges with the CPU.
  std::vector<int> matrices() const {
    std::vector<int> indices(model_.weights.movable.size());
    std::iota(indices.begin(), indices.end(), 0);
    std::erase_if(indices, [&](int index) {
      return !rows_.front().layers.contains(model_.weights.movable[index].layer);
    });
    std::ranges::stable_sort(indices, std::greater{}, [&](int index) {
      const WeightSizes::Movable& matrix = model_.weights.movable[index];
      return std::tuple(matrix.is_embedding, matrix.bytes, -spread(matrix.layer));
    });
    return indices;
  }

  Offloaded named_by_flags() const {
    const int first_on_host = options_.gpu_layers.value_or(model_.shape.layer_count());
    Offloaded named;
    for (const int layer : expert_layers())
      if (layer >= first_on_host || options_.experts_on_host(layer))
        named.expert_layers.insert(layer);
    const bool any = !named.empty() || first_on_host < model_.shape.layer_count();
    for (const int index : matrices()) {
      const WeightSizes::Movable& matrix = model_.weights.movable[index];
      if (matrix.is_embedding ? any : matrix.layer >= first_on_host) named.matrices.insert(index);
    }
    return named;
  }

  // Embeddings go first, then experts, of which a token reads few, and then the other matrices.
  Offloaded least_that_fits(Slack slack) const {
    const std::vector<int> layers = expert_layers(), dense = matrices();
    const auto embeddings = static_cast<int>(std::ranges::count_if(
        dense, [&](int index) { return model_.weights.movable[index].is_embedding; }));
    const auto with_experts = static_cast<int>(layers.size());
    const auto first = [&](int count) {
      const int experts = std::min(count, with_experts);
      return Offloaded{{layers.begin(), layers.begin() + experts},
                       {dense.begin(), dense.begin() + embeddings + count - experts}};
    };
    const int most = with_experts + static_cast<int>(dense.size()) - embeddings;
    if (fits(first(0), slack)) return first(0);
    const int least = count_while(most, [&](int count) { return !fits(first(count), slack); });
    if (least >= with_experts) return first(least);

    // With more layers offloaded, their common VRAM caches the experts in use. But each layer costs
    // a lookup and the host's memory, so no more go than leave a quarter of them uncached.
    constexpr int kMaxSpread = 4;
    const int wanted = std::min(kMaxSpread * least, with_experts);
    return first(least + count_while(wanted - least, [&](int more) {
                   return fits_on_host(first(least + more + 1));
                 }));
  }

  size_t largest_cache(Offloaded offloaded, Slack slack) const {
    const auto most = static_cast<int>(model_.bytes_of(offloaded).experts / kMiB);
    return kMiB * count_while(most, [&](int mib) {
             offloaded.expert_cache = (mib + 1) * kMiB;
             return fits(offloaded, slack);
           });
  }

  const Footprint& model_;
  const RunnerOptions& options_;
  const Machine& machine_;
  std::vector<Placement::Row> rows_;  // Only the first offloads.
};

}  // namespace

bool fits_with_ease(const Footprint& model, const RunnerOptions& options, const Machine& machine,
                    const std::string& gpu) {
  const OffloadPlanner planner(model, options, machine, gpu);
  return planner.fits(Offloaded{}, planner.modest());
}

std::optional<Placement> plan_offload(const Footprint& model, const RunnerOptions& options,
                                      const Machine& machine, std::span<const std::string> gpus) {
  OffloadPlanner planner(model, options, machine, gpus.front());
  for (size_t i = gpus.size() - 1; i > 0; --i) planner.add_stage(gpus[i]);
  return planner.plan();
}

std::string describe_offloaded(const Footprint& model, const Offloaded& offloaded) {
  const auto embeddings = std::ranges::count_if(
      offloaded.matrices, [&](int index) { return model.weights.movable[index].is_embedding; });
  std::vector<std::string> parts;
  if (embeddings > 0) parts.emplace_back("the embedding");
  if (!offloaded.expert_layers.empty())
    parts.push_back(fmt::format("the experts of {} layers", offloaded.expert_layers.size()));
  if (std::ssize(offloaded.matrices) > embeddings)
    parts.push_back(fmt::format("{} matrices", offloaded.matrices.size() - embeddings));
  return fmt::format("host memory has {}: {} of weights{}", fmt::join(parts, " and "),
                     format_bytes(model.bytes_of(offloaded).host),
                     offloaded.expert_cache > 0 ? fmt::format(", of which VRAM caches {}",
                                                              format_bytes(offloaded.expert_cache))
                                                : "");
}

}  // namespace tessera
