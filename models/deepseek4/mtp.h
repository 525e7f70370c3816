// DeepSeek-V4's multi-token prediction head: the input of models/drafters/stream_input.h, one layer
// that has only its window, and a last mix of its own.
#pragma once

#include <memory>

#include "models/deepseek4/weights.h"
#include "models/family.h"

namespace tessera::deepseek4 {

// As Family::read_mtp_head(), for the model with that `config` and those weights.
std::unique_ptr<Family> read_mtp(const Settings& settings, WeightSet& weights, const Config& config,
                                 const Weights& target);

}  // namespace tessera::deepseek4
