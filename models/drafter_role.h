// How a drafter works with the model that it drafts for, its target. The runtime knows no more of
// it.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/device/types.h"

namespace tessera {

// The keys that a drafter's rows see while it drafts.
enum class DraftMask : uint8_t {
  kCausal,
  kBidirectional,  // Those of the whole block too.
  kEarlierKeys,    // Not its own.
};

struct DrafterRole {
  const char* name = "a draft model";

  // With ModelShape::reads_hidden, it reads the residual stream that enters each of these layers of
  // the target, side by side. If there are none, it reads what leaves the last layer.
  std::vector<int> taps;

  // Otherwise it has no KV cache. It then reads only the rows that have logits, and takes every
  // step at the position of the last token.
  bool has_cache = true;
  std::vector<DraftMask> masks;  // For each of ModelShape::attention, unless all are causal.

  // If not 0, one pass over a block makes up to so many drafts. The block is the last token, and
  // then mask tokens.
  int block_drafts = 0;
  Token mask_token = 0;
  int first_draft_row = 1;  // The block's row that predicts the first draft.
};

}  // namespace tessera
