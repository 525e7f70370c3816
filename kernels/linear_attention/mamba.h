// MambaOp's arguments, and its steps before and after the scan, which every device shares.
#pragma once

#include <cmath>

#include "kernels/linear_attention/conv_column.h"
#include "kernels/linear_attention/mamba_ops.h"

namespace tessera {

inline constexpr int kMaxMambaGroups = 64;

class MambaPass {
 public:
  explicit MambaPass(const MambaOp& op)
      : layer(op.layer),
        projected_(op.projected),
        state_(op.state),
        workspace_(op.workspace),
        conv_{{op.projected.data + shape().width(), op.projected.rows, shape().conv_width(),
               op.projected.stride},
              nullptr,
              op.state,
              shape().log_bytes()} {
    conv_.state.data = static_cast<std::byte*>(state_.data) + shape().memory_bytes();
    if (state_.log != nullptr)
      conv_.state.log = static_cast<float*>(state_.log) + shape().scan_width();
  }

  constexpr const MambaShape& shape() const { return layer.shape; }

  // A token's inputs of the scan: x, B, C and dt, from these columns on.
  constexpr float* inputs(int row) const {
    return workspace_.data + static_cast<size_t>(row) * workspace_.cols;
  }
  constexpr int b_column(int head) const {
    return shape().width() + head / (shape().heads / shape().groups) * kMambaStateSize;
  }
  constexpr int c_column(int head) const {
    return b_column(head) + shape().groups * kMambaStateSize;
  }
  constexpr int step_column(int head) const { return shape().conv_width() + head; }
  constexpr int input_columns() const { return step_column(shape().heads); }

  constexpr float* results(int row) const { return inputs(row) + shape().scan_width(); }

  template <class Span>
  TESSERA_HOST_DEVICE float* logged_inputs(const Span& span, int draft) const {
    return static_cast<float*>(log_entry(state_, span, draft, shape().log_bytes()));
  }

  // The row of S for one column of x.
  TESSERA_HOST_DEVICE float* memory(int state_slot, int col) const {
    return static_cast<float*>(state_in(state_, state_slot)) +
           static_cast<size_t>(col) * kMambaStateSize;
  }

  // Before the scan, for each of input_columns().
  template <class Span>
  TESSERA_HOST_DEVICE void prepare(const Span& span, int row, int col) const {
    if (col >= shape().conv_width()) {
      const float step = conv_.x.row(row)[col] + layer.step_bias[col - shape().conv_width()];
      inputs(row)[col] = (step < 0 ? 0 : step) + log1pf(expf(-fabsf(step)));
      return;
    }
    const ConvColumn<kMambaTaps, Span> column(conv_, span, col);
    inputs(row)[col] =
        silu(column.result(layer.conv, span.position + row - span.row) + layer.conv_bias[col]);
  }

  // What the norm reads, once the scan has left S C in results().
  TESSERA_HOST_DEVICE float gated(int row, int col) const {
    return (results(row)[col] + layer.skip[col / shape().head_size] * inputs(row)[col]) *
           silu(projected_.row(row)[col]);
  }

  // After the scan, for each of input_columns(): the convolution's state, and the log.
  template <class Span>
  TESSERA_HOST_DEVICE void advance(const Span& span, int col, const StateCheckpoint* checkpoints,
                                   size_t count) const {
    if (col < shape().conv_width())
      ConvColumn<kMambaTaps, Span>(conv_, span, col).advance(checkpoints, count);
    for (int draft = 0; draft < span.drafts; ++draft)
      logged_inputs(span, draft)[col] = inputs(span.row + certain_tokens(span) + draft)[col];
  }

  Mamba layer;

 private:
  TESSERA_HOST_DEVICE static float silu(float x) { return x / (1 + expf(-x)); }

  Slice projected_;
  StateLayer state_;
  Tensor workspace_;
  ConvInputs conv_;
};

}  // namespace tessera
