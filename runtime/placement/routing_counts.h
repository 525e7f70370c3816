// How often each expert was chosen, as llama-imatrix records it.
#pragma once

#include <filesystem>

#include "runtime/placement/plan.h"

namespace tessera {

// No path gives no counts. Throws unless the file has some, and they suit the model.
RoutingCounts read_routing_counts(const std::filesystem::path& path, const WeightSizes& model);

}  // namespace tessera
