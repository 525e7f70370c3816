#include "models/footprint.h"

#include <numeric>
#include <utility>

#include "models/remote_experts.h"
#include "models/slot_samplers.h"
#include "models/workspace.h"

namespace tessera {

size_t crossing_bytes(const ModelShape& shape, int rows) {
  return sizeof(float) * rows *
         std::reduce(shape.carried_widths.begin(), shape.carried_widths.end(),
                     shape.residual_width);
}

Footprint::Footprint(const ModelShape& model, WeightSizes sizes, Device& ruler)
    : shape(model), weights(std::move(sizes)), ruler_(ruler) {}

std::vector<MemoryBudget> Footprint::budgets(const Placement& placement, const RunnerLimits& limits,
                                             std::span<const size_t> free) const {
  std::vector<MemoryBudget> all;
  for (int row = 0; row < std::ssize(placement.rows); ++row) {
    const auto& [device, layers] = placement.rows[row];
    if (all.empty() || all.back().device != device)
      all.push_back({.device = device, .gpu = is_gpu(device), .free = free[row], .layers = layers});
    else
      all.back().layers.reset();
    all.back().weights += weights_on(placement, row);
    all.back().working += working_on(placement, row, limits);
  }
  return all;
}

size_t Footprint::weights_on(const Placement& placement, int row) const {
  size_t total = row > 0 && placement.stages() > 1 ? weights.tied : 0;
  for (int index = 0; index < shape.layer_count(); ++index) {
    const WeightSizes::Layer& layer = weights.layers[index];
    const size_t remote = layer.expert_bytes * placement.remote_experts(index);
    if (placement.row_of(index) == row)
      total += layer.bytes + layer.expert_bytes * layer.experts.count - remote;
    else
      total += remote;
  }
  return total;
}

size_t Footprint::working_on(const Placement& placement, int row,
                             const RunnerLimits& limits) const {
  const int rows = limits.step_tokens;
  const bool samples = row + 1 == placement.stages();
  const int logits = samples ? logit_rows(limits, is_gpu(placement.rows[row].device)) : 0;
  size_t total = samples ? SlotSamplers::bytes(limits.slots, limits.vocab) : 0;
  if (row < placement.stages())
    total += Workspace::bytes(ruler_, shape, batch_limits(limits), logits);
  if (samples && row > 0) total += crossing_bytes(shape, rows);

  const ExpertShape experts = weights.largest_experts();
  if (placement.splits_experts()) total += RemoteExperts::bytes(experts, rows);
  // A GPU keeps the hidden values and the result of every expert that a row uses.
  if (is_gpu(placement.rows[row].device))
    total +=
        (sizeof(uint16_t) * experts.hidden + sizeof(float) * experts.width) * rows * experts.used;
  return total;
}

}  // namespace tessera
