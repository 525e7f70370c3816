// Where the n-gram layer keeps N(u) of earlier tokens: in its state, or in the log of drafts.
#pragma once

#include <cstddef>

#include "kernels/hyper_connections/gated_ops.h"
#include "kernels/speculative/draft_log.h"

namespace tessera {

// For each draft: its row of N(u).
constexpr size_t ngram_log_bytes(int width) { return sizeof(float) * kStreams * width; }

// Position p is row p % history of a state.
TESSERA_HOST_DEVICE inline float* kept_ngram(const NgramLayer& layer, int state_slot,
                                             int position) {
  return static_cast<float*>(state_in(layer.state, state_slot)) +
         static_cast<size_t>(position % layer.history()) * kStreams * layer.value.cols;
}

template <class Span>
TESSERA_HOST_DEVICE float* logged_ngram(const NgramLayer& layer, const Span& span, int draft) {
  return static_cast<float*>(
      log_entry(layer.state, span, draft, ngram_log_bytes(layer.value.cols)));
}

// The row of a position before the span. The accepted drafts are not in the state yet.
template <class Span>
TESSERA_HOST_DEVICE const float* earlier_ngram(const NgramLayer& layer, const Span& span,
                                               int position) {
  const int draft = position - span.position + span.accepted_drafts;
  return draft >= 0 ? logged_ngram(layer, span, draft) : kept_ngram(layer, span.state, position);
}

}  // namespace tessera
