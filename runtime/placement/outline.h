// Where a model would go and within what limits, worked out before any weight is loaded.
#pragma once

#include <string>
#include <vector>

#include "runtime/placement/plan.h"

namespace tessera {

struct Outline {
  SpeculationOptions speculation;  // What is left of that which was asked for.
  Placement placement;
  RunnerLimits limits;
  std::vector<std::string> placed;  // Lines for a user: as describe_placement(),
  std::string speculating;          // and the drafters, or why some are left out. It may be empty.
  bool encoder_on_cpu = false;
};

// Speculation that is only on by default never costs a start: an MTP head, and then lookup, is left
// out if the model would fail to load with it, or would spill from the GPUs. Before either,
// a vision encoder that nobody named moves to the CPU. `ruler` is as in Footprint.
Outline outline_model(const ModelFiles& files, const RunnerOptions& options, Device& ruler,
                      const Machine& machine);

}  // namespace tessera
