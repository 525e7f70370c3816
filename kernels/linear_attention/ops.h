// The ops that mix tokens through a recurrent state, each between its layer's two GEMMs.
//
// The gated delta net of Qwen3.5 and later is, for each token and value head:
//
//   q, k, v = silu(conv(qkv))                      causal, over kDeltaTaps tokens, for each column
//   k = k / sqrt(sum(k^2) + eps),  and q likewise, / sqrt(kDeltaHeadSize)
//   S = exp(decay_rate * softplus(alpha + decay_bias)) S
//   S += k (sigmoid(beta) (v - S^T k))^T
//   out = rms_norm(S^T q) * gate(z)
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/device/types.h"

namespace tessera {

// A family must refuse other sizes.
inline constexpr int kDeltaHeadSize = 128;  // Of keys and of values.
inline constexpr int kDeltaTaps = 4;

struct DeltaShape {
  int key_heads = 0;
  int value_heads = 0;  // A multiple of key_heads.

  constexpr int group() const { return value_heads / key_heads; }
  constexpr int key_width() const { return key_heads * kDeltaHeadSize; }
  constexpr int value_width() const { return value_heads * kDeltaHeadSize; }
  constexpr int conv_width() const { return 2 * key_width() + value_width(); }
  // Each value head's S and its convolutions' last inputs, in f32 and in a device's own order.
  constexpr size_t state_bytes() const {
    return sizeof(float) * value_width() * (kDeltaHeadSize + 3 * (kDeltaTaps - 1));
  }
};

struct DeltaNet {
  // Value head j reads key head j % key_heads (GGUF), or j / group() (safetensors).
  enum class Heads : uint8_t { kTiled, kGrouped };
  enum class Gate : uint8_t { kSilu, kSigmoid };

  DeltaShape shape;
  Heads heads = Heads::kTiled;
  Gate gate = Gate::kSilu;
  const float* conv = nullptr;        // [conv_width(), kDeltaTaps], the oldest token's tap first.
  const float* decay_rate = nullptr;  // [value_heads]: -exp(A_log).
  const float* decay_bias = nullptr;  // [value_heads]
  Norm norm;                          // [kDeltaHeadSize], for every head. q and k share its eps.

  constexpr int key_head(int value_head) const {
    return heads == Heads::kTiled ? value_head % shape.key_heads : value_head / shape.group();
  }
};

// qkv and z start on a multiple of four columns, in rows of such a length.
struct DeltaInputs {
  Slice qkv;          // The heads of q, then k, then v.
  Slice z;            // value_width() wide.
  Slice alpha, beta;  // A column for each value head.
};

// Sizes DeltaNetOp's workspace for batches of up to so many rows.
struct DeltaNetWorkspace {
  DeltaShape shape;
  int rows = 0;
};

// Advances each span's state, writes its checkpoints, and gives `out`, value_width() wide. Nothing
// else may write that state after the batch's assign(). It starts on a multiple of 16 bytes, as do
// the weights and `workspace`, which holds nothing between calls. The batch may have any HeadShape.
// A draft takes delta_log_bytes() of the log, which is aligned like the state.
struct DeltaNetOp {
  static constexpr const char* kName = "delta net";
  DeltaNet net;
  DeltaInputs inputs;
  StateLayer state;
  const Batch& batch;
  void* workspace = nullptr;
  Activations out;
};

inline constexpr int kShortConvTaps = 3;

// For each draft, and for each earlier token that the state holds: its row of b * x.
constexpr size_t short_conv_log_bytes(int width) { return sizeof(float) * width; }
constexpr size_t short_conv_state_bytes(int width) {
  return (kShortConvTaps - 1) * short_conv_log_bytes(width);
}

// LFM2's gated short convolution, causal and for each column: out = c * conv(b * x). It treats the
// state as DeltaNetOp does.
struct ShortConvOp {
  static constexpr const char* kName = "short conv";
  Slice bcx;                      // b, c and x, each as wide as `out`: a multiple of four.
  const float* kernel = nullptr;  // [column, kShortConvTaps], the oldest token's tap first.
  StateLayer state;
  const Batch& batch;
  Activations out;
};

}  // namespace tessera
