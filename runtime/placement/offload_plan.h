// Chooses the weights that one GPU uses from the host's memory.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "runtime/placement/plan.h"

namespace tessera {

// Whether all of the model fits, beside the VRAM that defaults spare and a useful KV cache.
bool fits_with_ease(const Footprint& model, const RunnerOptions& options, const Machine& machine,
                    const std::string& gpu);

// Offloads what -ngl, --n-cpu-moe and -ot name or, without those, as little as lets the rest fit.
// The first of `gpus` does so, and the others hold as many of the last layers as they can. It is
// empty if nothing is offloaded, or if the GPU's or the host's memory is too small.
std::optional<Placement> plan_offload(const Footprint& model, const RunnerOptions& options,
                                      const Machine& machine, std::span<const std::string> gpus);

// A line for a user.
std::string describe_offloaded(const Footprint& model, const Offloaded& offloaded);

}  // namespace tessera
