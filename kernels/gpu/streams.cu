// A hyper-connection mix, in two kernels.
//
// Shapes    streams [token, 4, width] f32; projection [24, 4, width] f32
// Work      The first joins the branch and projects the new streams while they are in registers.
//           A block has a slice of 128 columns, whose 48 KB of weights it reads once.
//           The second has a block for each token, which weighs the streams and norms their sum.
//           Beside those, a warp for each token runs Sinkhorn, which only the next mix waits for.
// Numerics  f32 throughout; slices are summed in a fixed order.
// Roofline  At width 4096 the first moves 144 KB a token and the second 72 KB: 0.07 us at 3 TB/s,
//           less what L2 keeps between them. The projection's 0.8 MFLOP take a fifth of that
//           without matrix units, which would have to split both operands to be as exact.
#include <algorithm>

#include "kernels/gpu/norm.cuh"
#include "kernels/gpu/streams.h"
#include "kernels/stream_gates.h"

namespace tessera::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kFewTokens = 16;
constexpr int kWarpTokens = 4;    // That share each load of a weight.
constexpr int kSquares = kGates;  // Where they are among the partial sums.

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

GPU_INLINE int slice_column() { return blockIdx.x * Mix::kSliceCols + 4 * lane_id(); }

GPU_INLINE Columns slice_weights(const Mix& mix, int gate) {
  return {mix.mixer.projection + gate * kStreams * mix.width(), mix.width(), slice_column(),
          gate < mix.gates()};
}

// A warp's share of one token. Loading is apart from joining so that many loads can be in flight.
struct TokenSlice {
  Columns x;
  float4 branch = {};
  float gate = 0;  // Lane l has gate l.

  GPU_INLINE void fetch(const Mix& mix, size_t row) {
    const Streams& streams = mix.streams;
    x = {mix.stream(row, 0), mix.width(), slice_column(), !streams.fresh};
    if (slice_column() < mix.width())
      branch = load<float4>(streams.branch.data + row * mix.width() + slice_column());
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

  GPU_INLINE void write(const Mix& mix, size_t row) const {
    const float squares = warp_reduce(x.dot(x), Sum{});
    if (lane_id() == 0) mix.partial(row, blockIdx.x)[kSquares] = squares;
    if (slice_column() >= mix.width()) return;
#pragma unroll
    for (int t = 0; t < kStreams; ++t) store(mix.stream(row, t) + slice_column(), x.at[t]);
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

// A block for each slice and token. Its warps divide the gates, and hold the weights themselves.
__global__ void __launch_bounds__(kThreads) join_few_kernel(Mix mix) {
  constexpr int kWarpGates = kGates / kWarps;
  start_next_kernel();
  Columns weights[kWarpGates];
#pragma unroll
  for (int i = 0; i < kWarpGates; ++i) weights[i] = slice_weights(mix, warp_id() * kWarpGates + i);
  await_inputs();

  TokenSlice token;
  token.fetch(mix, blockIdx.y);
  token.join();
#pragma unroll
  for (int i = 0; i < kWarpGates; ++i) {
    const float sum = warp_reduce(token.x.dot(weights[i]), Sum{});
    if (lane_id() == 0) mix.partial(blockIdx.y, blockIdx.x)[warp_id() * kWarpGates + i] = sum;
  }
  __syncthreads();  // Every warp has read the old streams.
  if (warp_id() == 0) token.write(mix, blockIdx.y);
}

using SliceWeights = float4[kGates][kStreams][kWarp];

GPU_INLINE void project_tokens(const Mix& mix, const SliceWeights& weights,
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
    if (row < mix.rows()) mix.partial(row, blockIdx.x)[first + lane_id() % kRoundGates] = sum;
  }
}

// Keeps the memory busy while a warp multiplies. A lane has one line of a stream or of the branch.
GPU_INLINE void prefetch_slice(const Mix& mix, int row) {
  constexpr int kLineCols = 32;
  constexpr int kLines = Mix::kSliceCols / kLineCols;
  const int s = lane_id() / kLines;
  const int col = blockIdx.x * Mix::kSliceCols + lane_id() % kLines * kLineCols;
  if (row >= mix.rows() || col >= mix.width() || s > kStreams) return;
  const float* branch = mix.streams.branch.data + static_cast<size_t>(row) * mix.width();
  prefetch((s < kStreams ? mix.stream(row, s) : branch) + col);
}

// The blocks of one slice stay on the card, and their warps take the tokens in turn.
__global__ void __launch_bounds__(kThreads, 2) join_many_kernel(Mix mix) {
  __shared__ SliceWeights weights;
  start_next_kernel();
#pragma unroll
  for (int i = 0; i < kGates / kWarps; ++i) {
    const int gate = i * kWarps + warp_id();
    const Columns loaded = slice_weights(mix, gate);
#pragma unroll
    for (int s = 0; s < kStreams; ++s) weights[gate][s][lane_id()] = loaded.at[s];
  }
  __syncthreads();
  await_inputs();

  for (int first = (warp_id() * gridDim.y + blockIdx.y) * kWarpTokens; first < mix.rows();
       first += kWarps * gridDim.y * kWarpTokens) {
    TokenSlice tokens[kWarpTokens];
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) tokens[i].fetch(mix, min(first + i, mix.rows() - 1));
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) {
      tokens[i].join();
      if (first + i < mix.rows()) tokens[i].write(mix, first + i);
    }
    prefetch_slice(mix, first + kWarps * gridDim.y * kWarpTokens);
    project_tokens(mix, weights, tokens, first);
  }
}

// By one warp, whose lane l sums and keeps gate l.
GPU_INLINE void write_gates(const Mix& mix, size_t row) {
  const GateLogit logit_of(mix.mixer, min(lane_id(), kGates - 1));
  await_inputs();
  float sum = 0;
#pragma unroll 32
  for (int slice = 0; slice < mix.slices(); ++slice)
    sum += mix.partial(row, slice)[min(lane_id(), kSquares)];
  const float gain = stream_gain(mix.mixer, from_lane(sum, kSquares), mix.width());
  const float logit = logit_of(gain * sum);

  StreamMatrix matrix;
#pragma unroll
  for (int i = 0; i < kStreams * kStreams; ++i) matrix.at[i] = from_lane(logit, kMatrixGates + i);
  matrix.sinkhorn(mix.mixer);
  float gate = post_gate(logit);
#pragma unroll
  for (int i = 0; i < kStreams * kStreams; ++i)
    gate = lane_id() == kMatrixGates + i ? matrix.at[i] : gate;
  if (lane_id() >= kPostGates && lane_id() < kGates)
    mix.streams.gates.data[row * kGates + lane_id()] = gate;
}

// Each warp finds them for itself. The constructor reads only weights.
struct PreGates {
  GateLogit logit_of;  // Lane l works out gate l % 4.
  float at[kStreams];

  GPU_INLINE explicit PreGates(const Mix& mix) : logit_of(mix.mixer, lane_id() % kStreams) {}

  GPU_INLINE void find(const Mix& mix, size_t row) {
    float sum = 0;
    float squares = 0;
#pragma unroll 4
    for (int slice = lane_id() / kStreams; slice < mix.slices(); slice += kWarp / kStreams) {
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

GPU_INLINE Columns row_share(const Mix& mix, size_t row, int i) {
  return {mix.stream(row, 0), mix.width(), 4 * static_cast<int>(i * kThreads + threadIdx.x)};
}

// The first blocks write gates. The others start from the last token, which L2 may still hold.
__global__ void __launch_bounds__(kThreads, 2) weigh_kernel(Mix mix) {
  start_next_kernel();
  const int row = gridDim.x - 1 - blockIdx.x;
  if (row >= mix.rows()) {
    const int token = blockIdx.x * kWarps + warp_id();
    if (token < mix.rows()) write_gates(mix, token);
    return;
  }
  RowNorm norm(mix.norm, mix.width());
  PreGates pre(mix);
  await_inputs();
  Columns held[RowShare::kHeld];
#pragma unroll
  for (int i = 0; i < RowShare::kHeld; ++i) held[i] = row_share(mix, row, i);
  pre.find(mix, row);
  const float unit = norm.apply([&](int i) { return held[i].weighed(pre.at); },
                                [&](int i) { return row_share(mix, row, i).weighed(pre.at); },
                                mix.normed.row(row), mix.normed.stride);
  if (threadIdx.x == 0) mix.normed.units[row] = unit;
}

__global__ void __launch_bounds__(kThreads) merge_kernel(Mix mix) {
  PreGates pre(mix);
  begin_kernel();
  const size_t row = blockIdx.x;
  const Columns x = row_share(mix, row, blockIdx.y);
  pre.find(mix, row);
  const int col = 4 * (blockIdx.y * kThreads + threadIdx.x);
  if (col < mix.width()) store(mix.merged.data + row * mix.width() + col, x.weighed(pre.at));
}

}  // namespace

void run_mix(Queue& queue, const Mix& mix) {
  if (mix.rows() <= kFewTokens) {
    queue.note("streams/few");
    queue.launch(join_few_kernel, {dim3(mix.slices(), mix.rows()), kThreads}, mix);
  } else {
    queue.note("streams/many");
    const int blocks_each =
        std::clamp(2 * queue.multiprocessors / mix.slices(), 1, ceil_div(mix.rows(), kWarpTokens));
    queue.launch(join_many_kernel, {dim3(mix.slices(), blocks_each), kThreads}, mix);
  }
  if (mix.merges())
    queue.launch(merge_kernel, {dim3(mix.rows(), ceil_div(mix.width(), 4 * kThreads)), kThreads},
                 mix);
  else
    queue.launch(weigh_kernel, {dim3(ceil_div(mix.rows(), kWarps) + mix.rows()), kThreads}, mix);
}

}  // namespace tessera::gpu
