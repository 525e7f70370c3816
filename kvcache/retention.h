// What a model caches besides full-attention KV pages (sliding windows and recurrent state), and
// the size of those pools.
#pragma once

#include <algorithm>

#include "kernels/device/types.h"

namespace tessera {

struct Retention {
  int window = 0;            // The longest sliding window of any layer; 0 if none.
  int window_pages = 0;      // At least live_window_pages(). Checkpoints use the rest.
  int checkpoint_slots = 0;  // State slots for checkpoints; 0 if no layer has recurrent state.
  int checkpoint_interval = kCheckpointTokens;  // A multiple of the page size.

  // Whether a sequence can resume only at a checkpoint of its window and its state.
  bool needs_checkpoints() const { return window > 0 || checkpoint_slots > 0; }
};

// The most pages that a token's window touches.
constexpr int pages_in_window(int window, int page_tokens = kPageTokens) {
  return window > 0 ? (window + page_tokens - 2) / page_tokens + 1 : 0;
}

// Enough for every slot's window during any step, so that none ever waits for a window page.
constexpr int live_window_pages(int window, BatchLimits most, int page_tokens = kPageTokens) {
  if (window == 0) return 0;
  const int whole_context = (most.context + page_tokens - 1) / page_tokens;
  const int each = std::min(pages_in_window(window, page_tokens) + 1, whole_context);
  return most.spans * each +
         (each < whole_context ? most.rows / page_tokens + most.decode_rows / page_tokens : 0);
}

}  // namespace tessera
