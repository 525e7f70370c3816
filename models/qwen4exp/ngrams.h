// Flash-Next's table of n-grams. With t0 for a token, and t1, t2 for those before it:
//
//   hash = t0 m0 xor t1 m1 [xor t2 m2],   row = offset + hash mod size
//
// Each length has several heads, and each head a range of rows of its own.
#pragma once

#include "models/layers/host_table.h"
#include "models/qwen35/weights.h"

namespace tessera::qwen35 {

// The table of the reader's layer. A file holds it whole, in shards, or as a tensor for each head.
const HostTable* read_ngram_table(const Settings& settings, const NgramConfig& config,
                                  const Reader& reader, WeightSet& weights);

}  // namespace tessera::qwen35
