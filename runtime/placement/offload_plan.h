// Chooses the weights that one GPU uses from the host's memory.
#pragma once

#include <optional>
#include <string>

#include "runtime/placement/plan.h"

namespace tessera {

// Whether all of the model fits, beside the VRAM that defaults spare and a useful KV cache.
bool fits_with_ease(const Footprint& model, const RunnerOptions& options, const Machine& machine,
                    const std::string& gpu);

// Offloads what -ngl, --n-cpu-moe and -ot name or, without those, as little as lets the rest fit.
// It is empty if that is nothing, or if the GPU's or the host's memory is too small.
std::optional<Placement> plan_offload(const Footprint& model, const RunnerOptions& options,
                                      const Machine& machine, const std::string& gpu);

// A line for a user.
std::string describe_offloaded(const Footprint& model, const Offloaded& offloaded);

}  // namespace tessera
