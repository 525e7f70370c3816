// What a model takes on each device of a placement. Arithmetic only.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "models/sizing.h"
#include "models/weight_set.h"

namespace tessera {

// What goes from one stage to the next.
size_t crossing_bytes(const ModelShape& shape, int rows);

struct Footprint {
  // `ruler` only says how large operands are. All but `sizes` must outlive this.
  Footprint(const ModelShape& model, WeightSizes sizes, Device& ruler);

  // One for each row, given the memory that is free there. Two rows on one device share one.
  std::vector<MemoryBudget> budgets(const Placement& placement, const RunnerLimits& limits,
                                    std::span<const size_t> free) const;
  size_t weights_on(const Placement& placement, int row) const;

  const ModelShape& shape;
  WeightSizes weights;

 private:
  size_t working_on(const Placement& placement, int row, const RunnerLimits& limits) const;

  Device& ruler_;
};

}  // namespace tessera
