// Flash-Next's residual streams: gated hyper-connections, and the n-gram layer that adds to them.
//
// They are Streams whose gates are [token, kStreams], and whose branch is joined as
//   X_s += gates[s] * branch
// N is a Norm over each stream alone. Its weight has kStreams * width values.
#pragma once

#include <cstddef>

#include "kernels/ops.h"
#include "kernels/streams.h"

namespace tessera {

// With n = N(X) and (low, inject) = down n / kStreams:
//   result = mean over s of sigmoid(up silu(low))_s * n_s,   gates = 2 sigmoid(inject)
struct GatedMixer {
  Norm norm;
  // From Device::load_matrix(), of any types.
  const Matrix* down = nullptr;  // The rows of low, then the kStreams of inject, if it has them.
  const Matrix* up = nullptr;    // [kStreams * width, rank]
};

inline constexpr int kMostNgramHistory = 16;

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
  StateLayer state;  // The last history() rows of N(u). It is aligned to a float.

  constexpr int history() const { return (taps - 1) * dilation; }  // Up to kMostNgramHistory.
  constexpr size_t state_bytes(int width) const {
    return sizeof(float) * history() * kStreams * width;
  }
};

// Found through StreamOps::gated(). Device::reserve() comes first.
class GatedStreamOps {
 public:
  virtual ~GatedStreamOps() = default;

  // What these ops need as `room`, which holds nothing between them. It grows with each argument.
  virtual size_t room_bytes(int rows, int width, int rank) const = 0;

  // Joins the branch, and writes the new gates and the result.
  virtual void mix(const Streams& streams, const GatedMixer& mixer, void* room, Operand out) = 0;
  // The last mix, whose `down` has only the rows of low. `out` may be the branch.
  virtual void merge(const Streams& streams, const GatedMixer& mixer, void* room, Tensor out) = 0;
  // Joins the branch and adds the layer's result. It leaves the gates zero, so the next mix, which
  // is not `fresh`, joins nothing. Any of the step's batches will do. Its bits do not depend on how
  // a sequence is cut into spans.
  virtual void add_ngrams(const Streams& streams, const NgramLayer& layer, const Batch& batch,
                          void* room) = 0;
};

}  // namespace tessera
