// A GEMM of activations and weights, as the kernels of every vendor take it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/device/gpu/activations.h"
#include "kernels/device/gpu/stream.h"
#include "kernels/encoder/ops.h"
#include "kernels/quant/gpu/matrix.h"

namespace tessera::gpu {

// The GEMM's epilogue: what becomes of the sums.
struct Output {
  enum class Mode : uint8_t {
    kStore,
    kAdd,
    kGated,  // activation(row 2i, row 2i + 1) goes to column i of `gated`.
  };

  Mode mode = Mode::kStore;
  float* data = nullptr;
  int stride = 0;
  HalfRows gated;
  float gain = 0;  // GpuMatrix::gain()
  Activation activation;
};

// BiasGemmOp's epilogue, for a kernel that can run it in place of the Output.
struct BiasedOutput {
  const float* bias = nullptr;
  Nonlinearity nonlinearity = Nonlinearity::kNone;
  HalfRows out;
  float gain = 0;  // A power of two, at least the L2 norm of any row of weights.
};

inline constexpr size_t kLaunchSegments = 3;

struct Gemm {
  HalfRows x;
  std::span<const Segment> segments;  // At most kLaunchSegments.
  Output out;
  // If `source.x` has data, `x` is only workspace for its deferred RMSNorm. See normalise_source().
  Normed source;
  MatrixHead next;         // Of the matrix that will probably be multiplied next, if that is known.
  Normed* then = nullptr;  // An RMSNorm of the result. A kernel that fuses it clears it.
  BiasedOutput* biased = nullptr;  // Likewise. Only with one segment.

  int strips() const {
    int total = 0;
    for (const Segment& segment : segments) total += segment.strips();
    return total;
  }
  bool is_fp8() const { return segments.front().layout == Layout::kFp8; }  // Then all are.
  bool takes_bytes() const {
    for (const Segment& segment : segments)
      if (segment.takes_bytes()) return true;
    return false;
  }
};

// Fills `x` if it is still to be computed. A kernel that does not fuse the norm calls this first.
void normalise_source(Stream& stream, const Gemm& gemm);

// Portable: any card, any number of tokens.
void gemm_scalar(Stream& stream, const Gemm& gemm);

// Applies Output::Mode::kGated to rows that hold a whole gate and then a whole up projection.
void finish_gate_then_up(Stream& stream, const HalfRows& x, Tensor both, const Output& out);

// Activations with a scale for each group: int8 in the order of tiles.cuh's quads, or else f16.
struct ByteRows {
  static constexpr int kMeansRun = 16;

  int8_t* values = nullptr;   // [row, stride]
  float* scales = nullptr;    // [tile, row, group of 32]
  uint16_t* means = nullptr;  // [row, means_stride] f16: of each step's values. Padded with zeros.
  int rows = 0;
  int stride = 0;

  constexpr int means_stride() const { return round_up(stride / 16, kMeansRun); }

  // In int8. As f16 they need no more than twice the columns would.
  static size_t bytes(int rows, int cols) {
    return static_cast<size_t>(rows) * round_up(cols, 16 * kMeansRun) * 5 / 4;
  }
};

// Quantises `x` to int8. The result is in the stream's scratch memory, and keeps the row scales of
// `x`.
ByteRows quantise(Stream& stream, const HalfRows& x);

// Likewise, but to f16 and without means, with scales that keep the sum over any tile of `segment`
// within f16's range.
ByteRows scale_for_half_sums(Stream& stream, const HalfRows& x, const Segment& segment);

}  // namespace tessera::gpu
