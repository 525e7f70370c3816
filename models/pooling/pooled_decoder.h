// A decoder that embeds or ranks, such as Qwen3-Embedding and Qwen3-Reranker.
#pragma once

#include "models/family.h"

namespace tessera {

// `decoder`, which was the last to ask for weights, with a pooler in place of its LM head.
std::unique_ptr<Family> with_pooler(std::unique_ptr<Family> decoder, Pooler pooler,
                                    const Settings& settings, WeightSet& weights);

}  // namespace tessera
