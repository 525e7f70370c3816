// What follows from a model's Pooler for the steps that it runs.
#pragma once

#include "models/pooler.h"

namespace tessera {

constexpr bool pools(const Pooler& pooler) { return pooler.task != Task::kGenerate; }

// Whether a result needs more than the last row of a causal pass. A prompt is then one span, with
// no early exit, and is never cached.
constexpr bool needs_whole_prompts(const Pooler& pooler) {
  return pools(pooler) && (pooler.bidirectional || pooler.pooling != Pooling::kLast);
}

// The columns that a model gives for each needed row: its logits, or its pooled result.
constexpr int output_width(const Pooler& pooler, int vocab) {
  return pools(pooler) ? pooler.size : vocab;
}

}  // namespace tessera
