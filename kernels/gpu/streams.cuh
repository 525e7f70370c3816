// A warp's share of a hyper-connection mix: a *slice* of 128 columns of every stream.
#pragma once

#include "kernels/gpu/norm.cuh"
#include "kernels/gpu/streams.h"
#include "kernels/stream_gates.h"

namespace tessera::gpu {

inline constexpr int kWarpTokens = 4;    // That share each load of a weight.
inline constexpr int kSquares = kGates;  // Where they are among the partial sums.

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
    const Streams& streams = mix.streams;
    x = {mix.stream(row, 0), mix.width(), slice_column(slice), !streams.fresh};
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
    const float squares = warp_reduce(x.dot(x), Sum{});
    if (lane_id() == 0) mix.partial(row, slice)[kSquares] = squares;
    if (slice_column(slice) >= mix.width()) return;
#pragma unroll
    for (int t = 0; t < kStreams; ++t) store(mix.stream(row, t) + slice_column(slice), x.at[t]);
  }
};

// Lane l gets the warp's sum of values[l]. Each round halves what a lane still has.
template <int kCount = kWarp>
GPU_INLINE float deal_sums(const float (&values)[kCount]) {
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    constexpr int kHalf = kCount / 2;
    const bool upper = (lane_id() & kHalf) != 0;
    float kept[kHalf];
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const float low = values[i];
      const float high = values[kHalf + i];
      kept[i] = (upper ? high : low) + shuffle_xor(upper ? low : high, kHalf);
    }
    return deal_sums<kHalf>(kept);
  }
}

using SliceWeights = float4[kGates][kStreams][kWarp];

GPU_INLINE void project_tokens(const Mix& mix, int slice, const SliceWeights& weights,
                               const TokenSlice (&tokens)[kWarpTokens], int first_row) {
  constexpr int kRoundGates = kWarp / kWarpTokens;
  const int row = first_row + lane_id() / kRoundGates;
#pragma unroll 1
  for (int first = 0; first < mix.gates(); first += kRoundGates) {
    float sums[kWarp] = {};
#pragma unroll
    for (int gate = 0; gate < kRoundGates; ++gate)
#pragma unroll
      for (int s = 0; s < kStreams; ++s) {
        const float4 weight = weights[first + gate][s][lane_id()];
#pragma unroll
        for (int i = 0; i < kWarpTokens; ++i) {
          float& sum = sums[i * kRoundGates + gate];
          sum = add_dot(sum, weight, tokens[i].x.at[s]);
        }
      }
    const float sum = deal_sums(sums);
    if (row < mix.rows()) mix.partial(row, slice)[first + lane_id() % kRoundGates] = sum;
  }
}

// Keeps the memory busy while a warp multiplies. A lane has one line of a stream or of the branch.
GPU_INLINE void prefetch_slice(const Mix& mix, int slice, int row) {
  constexpr int kLineCols = 32;
  constexpr int kLines = Mix::kSliceCols / kLineCols;
  const int s = lane_id() / kLines;
  const int col = slice * Mix::kSliceCols + lane_id() % kLines * kLineCols;
  if (row >= mix.rows() || col >= mix.width() || s > kStreams) return;
  const float* branch = mix.streams.branch.data + static_cast<size_t>(row) * mix.width();
  prefetch((s < kStreams ? mix.stream(row, s) : branch) + col);
}

// Each warp finds them for itself. The constructor reads only weights.
struct PreGates {
  GateLogit logit_of;  // Lane l works out gate l % 4.
  float at[kStreams];

  GPU_INLINE explicit PreGates(const Mix& mix) : logit_of(mix.mixer, lane_id() % kStreams) {}

  GPU_INLINE void find(const Mix& mix, size_t row, int slices) {
    float sum = 0;
    float squares = 0;
#pragma unroll 4
    for (int slice = lane_id() / kStreams; slice < slices; slice += kWarp / kStreams) {
      sum += mix.partial(row, slice)[lane_id() % kStreams];
      squares += mix.partial(row, slice)[kSquares];
    }
#pragma unroll
    for (int mask = kStreams; mask < kWarp; mask *= 2) {
      sum += shuffle_xor(sum, mask);
      squares += shuffle_xor(squares, mask);
    }
    const float gain = stream_gain(mix.mixer, squares, mix.width());
    const float gate = pre_gate(mix.mixer, logit_of(gain * sum));
#pragma unroll
    for (int s = 0; s < kStreams; ++s) at[s] = from_lane(gate, s);
  }
};

// Joins and projects kWarpTokens tokens, and fetches `kAhead` of those from `next` on into L2.
template <int kAhead>
GPU_INLINE void join_tokens(const Mix& mix, int slice, const SliceWeights& weights, int first,
                            int next, TokenSlice (&tokens)[kWarpTokens]) {
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i) tokens[i].fetch(mix, slice, min(first + i, mix.rows() - 1));
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i) {
    tokens[i].join();
    if (first + i < mix.rows()) tokens[i].write(mix, slice, first + i);
  }
#pragma unroll
  for (int i = 0; i < kAhead; ++i) prefetch_slice(mix, slice, next + i);
  project_tokens(mix, slice, weights, tokens, first);
}

// By `warps` warps, of which this is number `warp`.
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
