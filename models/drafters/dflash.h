// DFlash, and DFlash2 and DSpark, which add to it. One pass over a *block*, the last token and then
// mask tokens, drafts them all. The layers are Qwen3's. With N for RMSNorm:
//
//   for each token of the target:  c = N(Wfc [taps]);  every layer caches rope(N(Wk c)) and Wv c
//   a block attends to that cache and to itself, and row i predicts token i, or in DSpark i + 1
//
// DFlash2 convolves the input and the result of each sublayer along the block. It and DSpark also
// score each draft by the token before it, with h for the row's normed output:
//
//   DFlash2   logits += successors (predecessors[token] * Wh h), among the row's best few
//   DSpark    logits += successors predecessors[token]
#pragma once

#include <memory>

#include "models/family.h"

namespace tessera {

// `as_dspark` is for a file that does not say which row predicts which token.
std::unique_ptr<Family> read_dflash(const Settings& settings, WeightSet& weights,
                                    const Family& target, bool as_dspark);

}  // namespace tessera
