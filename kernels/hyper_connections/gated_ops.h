// Flash-Next's residual streams: gated hyper-connections, and the n-gram layer that adds to them.
//
// They are HyperConnections whose gates are [token, kStreams], and whose branch is joined as
//   X_s += gates[s] * branch
// N is a Norm over each stream alone. Its weight has kStreams * width values.
#pragma once

#include <cstddef>

#include "kernels/device/types.h"
#include "kernels/hyper_connections/ops.h"

namespace tessera {

// With n = N(X) and (low, inject) = down n / kStreams:
//   result = mean over s of sigmoid(up silu(low))_s * n_s,   gates = 2 sigmoid(inject)
struct GatedMixer {
  Norm norm;
  // From Device::load_matrix(), of any types.
  const Matrix* down = nullptr;  // The rows of low, then the kStreams of inject, if it has them.
  const Matrix* up = nullptr;    // [kStreams * width, rank]
};

inline constexpr int kMaxNgramHistory = 16;

// With g_s = N(key)_s . N(X)_s / sqrt(width), and u_s = sigmoid(sign(g_s) sqrt|g_s|) * value, where
// |g_s| is at least 1e-6:
//   X += u + silu(sum over taps i of kernel[i] * N(u) at (taps - 1 - i) * dilation tokens before)
struct NgramLayer {
  Slice key;    // [token, kStreams * width]
  Slice value;  // [token, width]
  Norm key_norm, query_norm, convolution_norm;
  const float* kernel = nullptr;  // [kStreams * width, taps]
  int taps = 0;
  int dilation = 0;
  // The last history() rows of N(u), aligned to a float. A draft takes ngram_log_bytes() of the
  // log.
  StateLayer state;

  constexpr int history() const { return (taps - 1) * dilation; }  // Up to kMaxNgramHistory.
  constexpr size_t state_bytes(int width) const {
    return sizeof(float) * history() * kStreams * width;
  }
};

// Sizes the `workspace` of the ops below, which holds nothing between them. It grows with each
// field.
struct GatedHcWorkspace {
  int rows = 0;
  int width = 0;
  int rank = 0;
};

// Joins the branch, and writes the new gates and the result.
struct GatedHcMixOp {
  static constexpr const char* kName = "hyper-connection";
  HyperConnections streams;
  GatedMixer mixer;
  void* workspace = nullptr;
  Activations out;
};

// The last mix, whose `down` has only the rows of low. `out` may be the branch.
struct GatedHcMergeOp {
  static constexpr const char* kName = "hyper-connection";
  HyperConnections streams;
  GatedMixer mixer;
  void* workspace = nullptr;
  Tensor out;
};

// Joins the branch and adds the layer's result. It leaves the gates zero, so the next mix, which is
// not `fresh`, joins nothing. Any of the step's batches will do. Its bits do not depend on how a
// sequence is cut into spans.
struct NgramOp {
  static constexpr const char* kName = "n-grams";
  HyperConnections streams;
  NgramLayer layer;
  const Batch& batch;
  void* workspace = nullptr;
};

}  // namespace tessera
