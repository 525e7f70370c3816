// Gated hyper-connections and the n-gram layer on a GPU.
#pragma once

#include <span>

#include "kernels/attention/gpu/batch_view.h"
#include "kernels/device/gpu/activations.h"
#include "kernels/device/gpu/stream.h"
#include "kernels/hyper_connections/gated_ops.h"
#include "kernels/quant/gpu/matrix.h"

namespace tessera::gpu {

// The fused kernels keep whole rows of `up` in registers.
inline constexpr int kHeldRankTiles = 5;
inline constexpr int kMaxHeldRank = kHeldRankTiles * kTileCols;

// One GatedHcMixOp, and its intermediate values.
struct GatedMix {
  HyperConnections streams;
  Norm norm;
  int rank = 0;
  HalfRows normed;   // n, with one row scale for all of a token's streams.
  Tensor low;        // down n
  HalfRows low_act;  // silu(low / kStreams)
  HalfRows out;

  // No gate exceeds 1, so the result's L2 norm is at most half of n's. At half of n's row scale it
  // is the gated sum of n's stored values, times this.
  static constexpr float kOutScale = 0.5F;
  static constexpr float kSumToOut = 1 / (kStreams * kOutScale);

  constexpr int rows() const { return streams.branch.rows; }
  constexpr int width() const { return streams.branch.cols; }
  constexpr float* residual(size_t row, int index) const {
    return streams.values.data + (row * kStreams + index) * width();
  }
  bool can_hold(std::span<const Segment> up) const {
    return up.size() == 1 && rank <= kMaxHeldRank && width() % kTileCols == 0;
  }
};

// The portable steps, before, between and after the two GEMMs.
void join_and_normalise(Stream& stream, const GatedMix& mix);
void activate_low(Stream& stream, const GatedMix& mix);  // Also writes the new gates.
// `logits` are the `up` GEMM's result for the rows from `first` on.
void weigh_streams(Stream& stream, const GatedMix& mix, Tensor logits, int first);

// `factors` is workspace for kStreams floats a token.
void add_ngrams(Stream& stream, const HyperConnections& hc, const NgramLayer& layer,
                const BatchView& batch, float* factors);

}  // namespace tessera::gpu
