// A warp's share of a hyper-connection mix: a *slice* of 128 columns of every stream.
#pragma once

#include "kernels/hyper_connections/gates.h"
#include "kernels/hyper_connections/gpu/mix.h"
#include "kernels/norm/gpu/norm.cuh"

namespace tessera::gpu {

inline constexpr int kWarpTokens = 4;    // Tokens that share each load of a weight.
inline constexpr int kSquares = kGates;  // The index of the sum of squares among the partial sums.

GPU_INLINE float from_lane(float value, int lane) { return shuffle_xor(value, lane_id() ^ lane); }

GPU_INLINE float4 scaled(float a, float4 x) { return {a * x.x, a * x.y, a * x.z, a * x.w}; }

GPU_INLINE float4 add_scaled(float4 sum, float a, float4 x) {
  return {fmaf(a, x.x, sum.x), fmaf(a, x.y, sum.y), fmaf(a, x.z, sum.z), fmaf(a, x.w, sum.w)};
}

GPU_INLINE float add_dot(float sum, float4 a, float4 b) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// Four columns of every stream, or the weights that meet them.
struct Columns {
  float4 at[kStreams] = {};

  GPU_INLINE Columns() {}
  GPU_INLINE Columns(const float* first_stream, int width, int col, bool wanted = true) {
    if (!wanted || col >= width) return;
#pragma unroll
    for (int s = 0; s < kStreams; ++s) at[s] = load<float4>(first_stream + s * width + col);
  }

  GPU_INLINE float dot(const Columns& other) const {
    float sum = 0;
#pragma unroll
    for (int s = 0; s < kStreams; ++s) sum = add_dot(sum, at[s], other.at[s]);
    return sum;
  }

  GPU_INLINE float4 weighed(const float (&by)[kStreams]) const {
    float4 sum = scaled(by[0], at[0]);
#pragma unroll
    for (int s = 1; s < kStreams; ++s) sum = add_scaled(sum, by[s], at[s]);
    return sum;
  }
};

GPU_INLINE int slice_column(int slice) { return slice * Mix::kSliceCols + 4 * lane_id(); }

GPU_INLINE Columns slice_weights(const Mix& mix, int slice, int gate) {
  return {mix.mixer.projection + gate * kStreams * mix.width(), mix.width(), slice_column(slice),
          gate < mix.gates()};
}

// A warp's share of one token. Loading is apart from joining so that many loads can be in flight.
struct TokenSlice {
  Columns x;
  float4 branch = {};
  float gate = 0;  // Lane l has gate l.

  GPU_INLINE void fetch(const Mix& mix, int slice, size_t row) {
    const HyperConnections& streams = mix.streams;
    x = {mix.residual(row, 0), mix.width(), slice_column(slice), !streams.fresh};
    if (slice_column(slice) < mix.width())
      branch = load<float4>(streams.branch.data + row * mix.width() + slice_column(slice));
    gate = lane_id() < kMatrixGates ? 1 : 0;
    if (!streams.fresh && lane_id() >= kPostGates && lane_id() < kGates)
      gate = streams.gates.data[row * kGates + lane_id()];
  }

  GPU_INLINE void join() {
    const Columns old = x;
#pragma unroll
    for (int t = 0; t < kStreams; ++t) {
      float column[kStreams];
#pragma unroll
      for (int s = 0; s < kStreams; ++s)
        column[s] = from_lane(gate, kMatrixGates + s * kStreams + t);
      x.at[t] = add_scaled(old.weighed(column), from_lane(gate, kPostGates + t), branch);
    }
  }

  GPU_INLINE void write(const Mix& mix, int slice, size_t row) const {
    if (slice_column(slice) >= mix.width()) return;
#pragma unroll
    for (int t = 0; t < kStreams; ++t) store(mix.residual(row, t) + slice_column(slice), x.at[t]);
  }
};

// A reduce-scatter: each run of kLanes / kCount lanes gets the warp's sum of one value, in order.
// Each round halves what a lane still has.
template <int kCount, int kLanes = kWarp>
GPU_INLINE float deal_sums(const float (&values)[kCount]) {
  if constexpr (kCount == 1) {
    return warp_reduce<kLanes>(values[0], Sum{});
  } else {
    constexpr int kHalf = kCount / 2;
    const bool upper = (lane_id() & kLanes / 2) != 0;
    float kept[kHalf];
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const float low = values[i];
      const float high = values[kHalf + i];
      kept[i] = (upper ? high : low) + shuffle_xor(upper ? low : high, kLanes / 2);
    }
    return deal_sums<kHalf, kLanes / 2>(kept);
  }
}

using SliceWeights = float4[kGates][kStreams][kWarp];

inline constexpr int kRoundGates = kWarp / kWarpTokens;

// Lane 8i + g writes, and is given, token i's share of gate `first_gate` + g.
GPU_INLINE float project_tokens(const Mix& mix, int slice, const SliceWeights& weights,
                                const TokenSlice (&tokens)[kWarpTokens], int first_row,
                                int first_gate) {
  float sums[kWarp] = {};
#pragma unroll
  for (int gate = 0; gate < kRoundGates; ++gate)
#pragma unroll
    for (int s = 0; s < kStreams; ++s) {
      const float4 weight = weights[first_gate + gate][s][lane_id()];
#pragma unroll
      for (int i = 0; i < kWarpTokens; ++i) {
        float& sum = sums[i * kRoundGates + gate];
        sum = add_dot(sum, weight, tokens[i].x.at[s]);
      }
    }
  const float sum = deal_sums(sums);
  const int row = first_row + lane_id() / kRoundGates;
  if (row < mix.rows()) mix.partial(row, slice)[first_gate + lane_id() % kRoundGates] = sum;
  return sum;
}

// Keeps the memory busy while a warp multiplies. A lane has one line of a stream or of the branch.
GPU_INLINE void prefetch_slice(const Mix& mix, int slice, int row) {
  constexpr int kLineCols = 32;
  constexpr int kLines = Mix::kSliceCols / kLineCols;
  const int s = lane_id() / kLines;
  const int col = slice * Mix::kSliceCols + lane_id() % kLines * kLineCols;
  if (row >= mix.rows() || col >= mix.width() || s > kStreams) return;
  const float* branch = mix.streams.branch.data + static_cast<size_t>(row) * mix.width();
  prefetch((s < kStreams ? mix.residual(row, s) : branch) + col);
}

GPU_INLINE void fetch_tokens(const Mix& mix, int slice, int first,
                             TokenSlice (&tokens)[kWarpTokens]) {
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i) tokens[i].fetch(mix, slice, min(first + i, mix.rows() - 1));
}

// Writes the new streams and their squares. Lanes 8i to 8i + 7 are given those of token i.
GPU_INLINE float join_tokens(const Mix& mix, int slice, int first,
                             TokenSlice (&tokens)[kWarpTokens]) {
  float squares[kWarpTokens];
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i) {
    tokens[i].join();
    squares[i] = tokens[i].x.dot(tokens[i].x);
    if (first + i < mix.rows()) tokens[i].write(mix, slice, first + i);
  }
  const float own = deal_sums(squares);
  const int row = first + lane_id() / kRoundGates;
  if (lane_id() % kRoundGates == 0 && row < mix.rows()) mix.partial(row, slice)[kSquares] = own;
  return own;
}

// Copies a slice's weights to shared memory. `warps` warps call it, of which this is number `warp`.
GPU_INLINE void stage_weights(const Mix& mix, int slice, int warp, int warps,
                              SliceWeights& weights) {
#pragma unroll 3
  for (int gate = warp; gate < kGates; gate += warps) {
    const Columns loaded = slice_weights(mix, slice, gate);
#pragma unroll
    for (int s = 0; s < kStreams; ++s) weights[gate][s][lane_id()] = loaded.at[s];
  }
}

}  // namespace tessera::gpu
