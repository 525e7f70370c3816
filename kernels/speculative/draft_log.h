// Where ops keep what they need of a span's drafts until the slot's next span says how many were
// accepted. A `Span` is the CPU's PlacedSpan or the GPU's SpanPlace.
//
// The log has an entry for each draft: either its inputs, which the next span replays, or a
// *snapshot* of the state after it. A span must read the old entries before it writes its own.
#pragma once

#include <cstddef>
#include <cstring>

#include "kernels/device/host_device.h"
#include "kernels/device/types.h"

namespace tessera {

// For a layer with several ops: the state from `offset` on, and the log from `log_offset` of the
// layer's `log_bytes` for each draft on.
inline StateLayer state_from(StateLayer layer, size_t offset, size_t log_offset, size_t log_bytes) {
  layer.data = static_cast<std::byte*>(layer.data) + offset;
  if (layer.log != nullptr)
    layer.log = static_cast<std::byte*>(layer.log) + layer.log_stride / log_bytes * log_offset;
  return layer;
}

TESSERA_HOST_DEVICE inline void* state_in(StateLayer layer, int state_slot) {
  return static_cast<std::byte*>(layer.data) + state_slot * layer.stride;
}

template <class Span>
TESSERA_HOST_DEVICE void* log_entry(StateLayer layer, const Span& span, int draft, size_t bytes) {
  return static_cast<std::byte*>(layer.log) + span.log_slot * layer.log_stride + draft * bytes;
}

// The tokens before a span's drafts. The state slot is left as it stands after them.
template <class Span>
constexpr int certain_tokens(const Span& span) {
  return span.tokens - span.drafts;
}

// With snapshots: where the state lies after the span's first `tokens`, which may be none.
template <class Span>
TESSERA_HOST_DEVICE void* state_after(StateLayer layer, const Span& span, int tokens,
                                      size_t bytes) {
  const int drafts = tokens == 0 ? span.accepted_drafts : tokens - certain_tokens(span);
  return drafts > 0 ? log_entry(layer, span, drafts - 1, bytes) : state_in(layer, span.state);
}

// With snapshots, on the CPU: returns the state before `token`, where that token is to update it.
template <class Span>
void* state_to_update(StateLayer layer, const Span& span, int token, size_t bytes) {
  const void* before = state_after(layer, span, token, bytes);
  void* after = state_after(layer, span, token + 1, bytes);
  if (after != before) std::memcpy(after, before, bytes);
  return after;
}

}  // namespace tessera
