// Flash-Next's multi-token prediction head: the input of models/drafters/stream_input.h, one layer
// with attention, and a last mix of its own. It attends to every key, as its GGUF files ask: within
// the indexer's budget, that is the indexer's choice too.
#pragma once

#include "models/qwen35/mtp.h"

namespace tessera::qwen35 {

// As Family::read_mtp_head().
std::unique_ptr<Family> read_stream_mtp(const Settings& settings, WeightSet& weights,
                                        const MtpTarget& target);

}  // namespace tessera::qwen35
