// The memory that a model takes on each device of a placement. Arithmetic only.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "kernels/collective/rank_group.h"
#include "models/loading/weight_set.h"
#include "runtime/memory/sizing.h"

namespace tessera {

// The activations that one pipeline stage sends to the next.
size_t crossing_bytes(const ModelShape& shape, int rows);

struct OffloadedBytes {
  size_t host = 0;
  size_t vram = 0;     // What the weights would have taken there,
  size_t experts = 0;  // and of that, the experts.
  size_t working = 0;  // The VRAM that they pass through.
};

struct Footprint {
  // `ruler` is only asked for the sizes of activations and workspaces. It and `model` must outlive
  // this.
  Footprint(const ModelShape& model, WeightSizes sizes, WeightSizes on_gpu, Device& ruler);
  Footprint(const ModelShape& model, const WeightSet& set, Device& ruler)
      : Footprint(model, set.sizes(), set.sizes(Layouts::kGpu), ruler) {
    widths_ = set.collective_widths();
  }

  // fit_pool(), with the working memory of the slots and the step that it settles on.
  RunnerLimits fit(const Placement& placement, const RunnerOptions& options,
                   std::span<const size_t> free) const;

  // A budget for each device, given the free memory of each row. Rows on one device share a budget.
  std::vector<MemoryBudget> budgets(const Placement& placement, const RunnerLimits& limits,
                                    std::span<const size_t> free) const;
  size_t weights_on(const Placement& placement, int row) const;  // Without an expert cache.
  OffloadedBytes bytes_of(const Offloaded& offloaded) const;
  RankGroup::Options collectives(const RunnerLimits& limits) const;  // Of `ranks`.

  const ModelShape& shape;
  WeightSizes weights;
  std::vector<Footprint> ranks;  // For a tensor split: see ShardedModel.

 private:
  size_t working_on(const Placement& placement, int row, const RunnerLimits& limits) const;
  size_t gpu_scratch(int rows) const;
  size_t gpu_kv_splits(const RunnerLimits& limits) const;

  WeightSizes gpu_weights_;
  CollectiveWidths widths_;
  Device& ruler_;
};

}  // namespace tessera
