// One column of one span in a causal convolution, on any device. The state has a row for each of
// the last kTaps - 1 inputs, and the log one for each draft. See draft_log.h for `Span`.
#pragma once

#include <cstddef>

#include "kernels/speculative/draft_log.h"

namespace tessera {

struct ConvInputs {
  Slice x;
  const float* factors = nullptr;  // Optional: they multiply x, and have its stride.
  StateLayer state;
  size_t log_bytes = 0;  // From one draft's row to the next.
};

template <int kTaps, class Span>
class ConvColumn {
 public:
  TESSERA_HOST_DEVICE ConvColumn(const ConvInputs& in, const Span& span, int col)
      : in_(in), span_(span), col_(col) {}

  // `kernel` is [column, kTaps], with the oldest token's tap first.
  TESSERA_HOST_DEVICE float result(const float* kernel, int position) const {
    const auto convolve = [&](auto value) {
      float sum = 0;
      for (int tap = 0; tap < kTaps; ++tap)
        sum += kernel[col_ * kTaps + tap] * value(position - kHistory + tap);
      return sum;
    };
    // Most tokens need no state, and without branches their loads overlap.
    if (position - kHistory >= span_.position) return convolve([&](int at) { return given(at); });
    return convolve([&](int at) { return input(at); });
  }

  // It follows every result(). A checkpoint may need the old state, and the state the old log, so
  // they are written in that order.
  TESSERA_HOST_DEVICE void advance(const StateCheckpoint* checkpoints, size_t count) const {
    for (size_t i = 0; i < count; ++i)
      keep(checkpoints[i].position - kHistory, checkpoints[i].position, checkpoints[i].state_slot);
    const int first_new = span_.position - span_.accepted_drafts;
    const int end = span_.position + certain_tokens(span_);
    keep(first_new > end - kHistory ? first_new : end - kHistory, end, span_.state);
    for (int draft = 0; draft < span_.drafts; ++draft) logged(draft) = input(end + draft);
  }

 private:
  static constexpr int kHistory = kTaps - 1;

  TESSERA_HOST_DEVICE float& kept(int state_slot, int position) const {
    auto* rows = static_cast<float*>(state_in(in_.state, state_slot));
    return rows[position % kHistory * in_.x.cols + col_];
  }
  TESSERA_HOST_DEVICE float& logged(int draft) const {
    return static_cast<float*>(log_entry(in_.state, span_, draft, in_.log_bytes))[col_];
  }

  TESSERA_HOST_DEVICE float given(int position) const {
    const size_t at =
        static_cast<size_t>(span_.row + position - span_.position) * in_.x.stride + col_;
    return in_.factors != nullptr ? in_.factors[at] * in_.x.data[at] : in_.x.data[at];
  }

  // The accepted drafts are not in the state yet.
  TESSERA_HOST_DEVICE float input(int position) const {
    if (position >= span_.position) return given(position);
    if (position < 0) return 0;
    const int draft = position - span_.position + span_.accepted_drafts;
    return draft >= 0 ? logged(draft) : kept(span_.state, position);
  }

  TESSERA_HOST_DEVICE void keep(int begin, int end, int state_slot) const {
    for (int position = begin; position < end; ++position)
      kept(state_slot, position) = input(position);
  }

  const ConvInputs& in_;
  const Span& span_;
  int col_;
};

}  // namespace tessera
