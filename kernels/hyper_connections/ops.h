// Hyper-connections: four residual streams in place of one, mixed around every sublayer.
#pragma once

#include "kernels/device/types.h"

namespace tessera {

inline constexpr int kStreams = 4;

// A token's gates: pre[s], then post[t], then C[s][t], where s is an old stream and t a new one.
inline constexpr int kPostGates = kStreams;
inline constexpr int kMatrixGates = 2 * kStreams;
inline constexpr int kGates = kMatrixGates + kStreams * kStreams;

// The streams between two mixes. A sublayer leaves its result in `branch`, and the next mix begins
// by joining it to them:   X_t = post[t] * branch + sum over s of C[s][t] * X_s
struct HyperConnections {
  Tensor values;  // [token, kStreams * width]
  Tensor gates;   // [token, kGates]. Only post and C are kept here.
  Tensor branch;  // [token, width], a multiple of 4.
  // If so, every stream becomes a copy of `branch`, and the other two may hold anything.
  bool fresh = false;
};

// With m = scale[part] * projection (X / sqrt(mean(X^2) + norm_eps)) + base, over all streams:
//   pre = sigmoid(m) + eps,   post = 2 sigmoid(m),   C = softmax over t of m, + eps
// C is then divided by its sums + eps: over s, and `iterations` - 1 times over t and over s.
struct Mixer {
  const float* projection = nullptr;  // [kGates, kStreams * width]
  const float* base = nullptr;        // [kGates]
  const float* scale = nullptr;       // [3]: of pre, post and C.
  float norm_eps = 0;
  float eps = 0;
  int iterations = 1;
};

// Joins the branch, writes the new gates, and gives out = rms_norm(sum over s of pre[s] * X_s).
struct HcMixOp {
  static constexpr const char* kName = "hyper-connection";
  HyperConnections streams;
  Mixer mixer;
  Norm norm;
  Activations out;
};

// The last mix, whose mixer has only the weights of pre. It has no norm, and writes no gates.
// `out` may be the branch.
struct HcMergeOp {
  static constexpr const char* kName = "hyper-connection";
  HyperConnections streams;
  Mixer mixer;
  Tensor out;
};

}  // namespace tessera
