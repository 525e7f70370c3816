// Mamba-2, between its two GEMMs. For each token, and each head with its group's B and C:
//
//   x, B, C = silu(conv(xbc) + conv_bias)          causal, over kMambaTaps tokens, for each column
//   dt = softplus(dt + step_bias)
//   S = exp(decay_rate * dt) S + dt x B^T
//   out = rms_norm((S C + skip * x) * silu(z))     over the columns of each group of heads
#pragma once

#include <cstddef>

#include "kernels/device/types.h"

namespace tessera {

// A family must refuse other sizes.
inline constexpr int kMambaStateSize = 128;  // Of B and of C.
inline constexpr int kMambaTaps = 4;

struct MambaShape {
  int heads = 0;
  int head_size = 0;  // A multiple of four.
  int groups = 0;     // They divide the heads.

  constexpr int width() const { return heads * head_size; }
  constexpr int conv_width() const { return width() + 2 * groups * kMambaStateSize; }
  // The scan reads each token's x, B, C and dt, in rows of a multiple of four columns.
  constexpr int scan_width() const { return conv_width() + (heads + 3) / 4 * 4; }
  constexpr int workspace_width() const { return scan_width() + width(); }

  // Each head's S, and then the convolution's last inputs.
  constexpr size_t memory_bytes() const { return sizeof(float) * width() * kMambaStateSize; }
  constexpr size_t state_bytes() const {
    return memory_bytes() + sizeof(float) * (kMambaTaps - 1) * conv_width();
  }
  // For each draft: the inputs of the scan and of the convolution.
  constexpr size_t log_bytes() const { return sizeof(float) * (scan_width() + conv_width()); }
};

struct Mamba {
  MambaShape shape;
  const float* conv = nullptr;        // [conv_width(), kMambaTaps], the oldest token's tap first.
  const float* conv_bias = nullptr;   // [conv_width()]
  const float* step_bias = nullptr;   // [heads]
  const float* decay_rate = nullptr;  // [heads]: -exp(A_log).
  const float* skip = nullptr;        // [heads]
  Norm norm;                          // [width()]
};

// It treats the state and the log as DeltaNetOp does.
struct MambaOp {
  static constexpr const char* kName = "mamba";
  Mamba layer;
  Slice projected;  // z, then xbc, then dt.
  StateLayer state;
  const Batch& batch;
  Tensor workspace;  // workspace_width() wide. It holds nothing between calls.
  Activations out;
};

}  // namespace tessera
