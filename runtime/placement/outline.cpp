#include "runtime/placement/outline.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <optional>

#include "runtime/model.h"
#include "runtime/placement/routing_counts.h"
#include "runtime/tensor_parallel/sharded_model.h"
#include "weights/file.h"

namespace tessera {
namespace {

std::string describe_speculation(const ModelShape& shape, const RunnerLimits& limits) {
  if (limits.max_drafts == 0) return {};
  std::vector<std::string> sources;
  if (limits.drafting.lookup) sources.emplace_back("lookup");
  if (shape.drafter != nullptr) sources.emplace_back(shape.drafter->role.name);
  return fmt::format("{}, with {} {} drafts", fmt::join(sources, " and "),
                     limits.drafting.min_drafts >= limits.max_drafts ? "always" : "up to",
                     limits.max_drafts);
}

Outline outline_placed(const Footprint& footprint, const Placement& placement,
                       const RunnerOptions& options, const Machine& machine) {
  std::vector<size_t> free(placement.rows.size());
  std::ranges::transform(placement.rows, free.begin(), machine.free_memory,
                         &Placement::Row::device);
  const RunnerLimits limits = footprint.fit(placement, options, free);
  return {options.speculation,
          placement,
          limits,
          describe_placement(footprint, placement),
          describe_speculation(footprint.shape, limits),
          options.vision.on_cpu};
}

Outline outline_exactly(const ModelFiles& files, const RunnerOptions& options, Device& ruler,
                        const Machine& machine) {
  const Model model(files, options);
  const Footprint footprint(model.shape, model.weights, ruler);
  const Placement placement = plan_placement(
      footprint, options, machine, read_routing_counts(options.routing_counts, footprint.weights));
  if (!placement.splits_tensors()) return outline_placed(footprint, placement, options, machine);
  const ShardedModel shards(files, options, placement, ruler);
  return outline_placed(shards.footprint(), placement, options, machine);
}

bool spills(const Outline& outline) {
  const Placement& placement = outline.placement;
  return std::ranges::any_of(placement.rows, [](const auto& row) { return is_gpu(row.device); }) &&
         !placement.is_all_in_vram();
}

// The same options with one drafter fewer, unless the user has asked for those that are left.
std::optional<RunnerOptions> with_less_speculation(RunnerOptions options) {
  SpeculationOptions& own = options.speculation;
  const bool named = own.files && !own.files_by_default;
  if (named || own.required || !(own.neural || own.lookup)) return std::nullopt;
  (own.neural ? own.neural : own.lookup) = false;
  return options;
}

Outline because(Outline outline, const std::string& reason) {
  outline.speculating = fmt::format("{}, since with more {}",
                                    outline.limits.max_drafts > 0 ? "only lookup" : "off", reason);
  return outline;
}

Outline outline_drafters(const ModelFiles& files, const RunnerOptions& options, Device& ruler,
                         const Machine& machine) {
  const std::optional<RunnerOptions> less = with_less_speculation(options);
  Outline outline;
  try {
    outline = outline_exactly(files, options, ruler, machine);
  } catch (const std::runtime_error& error) {
    if (!less) throw;
    return because(outline_drafters(files, *less, ruler, machine),
                   fmt::format("the start fails: {}", error.what()));
  }
  if (!less || !spills(outline)) return outline;
  const Outline leaner = outline_drafters(files, *less, ruler, machine);
  return spills(leaner) ? outline : because(leaner, "the model would not fit in VRAM");
}

// Whether it has fewer drafters than `other`, or leaves more to the host.
bool is_slower(const Outline& outline, const Outline& other) {
  return outline.speculation.neural != other.speculation.neural ||
         outline.speculation.lookup != other.speculation.lookup ||
         (!outline.placement.is_all_in_vram() && outline.placed != other.placed);
}

}  // namespace

Outline outline_model(const ModelFiles& files, const RunnerOptions& options, Device& ruler,
                      const Machine& machine) {
  if (options.vision.named || options.vision.reserved_bytes == 0)
    return outline_drafters(files, options, ruler, machine);
  RunnerOptions moved = options;
  moved.vision.on_cpu = true;
  moved.vision.reserved_bytes = 0;
  Outline apart = outline_drafters(files, moved, ruler, machine);
  try {
    Outline together = outline_drafters(files, options, ruler, machine);
    if (!is_slower(together, apart)) return together;
  } catch (const std::runtime_error&) {
    if (!is_gpu(apart.placement.rows.front().device)) throw;
  }
  apart.placed.push_back(
      fmt::format("the vision encoder runs on the CPU, since the model needs its {} of VRAM",
                  format_bytes(options.vision.reserved_bytes)));
  return apart;
}

}  // namespace tessera
