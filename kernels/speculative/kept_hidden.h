// What the CPU's and the GPU's speculative ops share.
#pragma once

#include "kernels/device/host_device.h"
#include "kernels/speculative/draft_log.h"
#include "kernels/speculative/ops.h"

namespace tessera {

TESSERA_HOST_DEVICE inline float* kept_hidden(StateLayer state, int slot, int position, int width) {
  return static_cast<float*>(state_in(state, slot)) +
         static_cast<size_t>(position % kKeptHidden) * width;
}

// Whether KeepHiddenOp keeps `position` of a span that ends at `end`.
constexpr bool stays_hidden(int position, int end) { return end - position < kKeptHidden; }

// The norm of the stream that starts at that column.
TESSERA_HOST_DEVICE inline Norm from_column(Norm norm, int first) {
  return {norm.weight != nullptr ? norm.weight + first : nullptr, norm.eps};
}

TESSERA_HOST_DEVICE inline void place_draft(const Guess& guess, int index) {
  if (index < guess.count)
    guess.drafts[index] = guess.text[*guess.position - guess.first_position + index];
}

}  // namespace tessera
