// DRY and the filters of kernels/sampling/filters.h on the CPU.
#pragma once

#include <span>

#include "kernels/sampling/ops.h"

namespace tessera::cpu {

// Penalises the adjusted `scores` of a resolved row, and sets those that are dropped to -infinity.
// `scratch` holds three floats for each.
void filter_scores(std::span<float> scores, std::span<const float> logits, const SampleRow& row,
                   float* scratch);

}  // namespace tessera::cpu
