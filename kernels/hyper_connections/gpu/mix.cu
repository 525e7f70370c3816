// A hyper-connection mix, in two kernels.
//
// Shapes    streams [token, 4, width] f32; projection [24, 4, width] f32
// Work      The first joins the branch and projects the new streams while they are in registers.
//           A block has a slice of 128 columns, whose 48 KB of weights it reads once.
//           The second has a block for each token, which weighs the streams and norms their sum.
//           Beside those, a warp for each token runs Sinkhorn, which only the next mix waits for.
// Numerics  f32 throughout. Both joins and Hopper's cluster kernel add in one order, so the row
//           count may choose among them.
// Roofline  At width 4096 the first moves 144 KB a token and the second 72 KB: 0.07 us at 3 TB/s,
//           less what L2 keeps between them. The projection's 0.8 MFLOP take a fifth of that
//           without matrix units, which would have to split both operands to be as exact.
#include <algorithm>

#include "kernels/hyper_connections/gpu/mix.cuh"

namespace tessera::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kFewTokens = 16;

// A block for each slice and token. Its warps divide the gates, and hold the weights themselves.
__global__ void __launch_bounds__(kThreads) join_few_kernel(Mix mix) {
  constexpr int kWarpGates = kGates / kWarps;
  start_next_kernel();
  Columns weights[kWarpGates];
#pragma unroll
  for (int i = 0; i < kWarpGates; ++i)
    weights[i] = slice_weights(mix, blockIdx.x, warp_id() * kWarpGates + i);
  await_inputs();

  TokenSlice token;
  token.fetch(mix, blockIdx.x, blockIdx.y);
  token.join();
#pragma unroll
  for (int i = 0; i < kWarpGates; ++i) {
    const float sum = warp_reduce(token.x.dot(weights[i]), Sum{});
    if (lane_id() == 0) mix.partial(blockIdx.y, blockIdx.x)[warp_id() * kWarpGates + i] = sum;
  }
  __syncthreads();  // Every warp has read the old streams.
  if (warp_id() != 0) return;
  token.write(mix, blockIdx.x, blockIdx.y);
  const float squares = warp_reduce(token.x.dot(token.x), Sum{});
  if (lane_id() == 0) mix.partial(blockIdx.y, blockIdx.x)[kSquares] = squares;
}

// Persistent blocks for each slice, with the tokens interleaved over their warps.
__global__ void __launch_bounds__(kThreads, 2) join_many_kernel(Mix mix) {
  __shared__ SliceWeights weights;
  start_next_kernel();
  stage_weights(mix, blockIdx.x, warp_id(), kWarps, weights);
  __syncthreads();
  await_inputs();

  const int stride = kWarps * gridDim.y * kWarpTokens;
  for (int first = (warp_id() * gridDim.y + blockIdx.y) * kWarpTokens; first < mix.rows();
       first += stride) {
    TokenSlice tokens[kWarpTokens];
    fetch_tokens(mix, blockIdx.x, first, tokens);
    join_tokens(mix, blockIdx.x, first, tokens);
    prefetch_slice(mix, blockIdx.x, first + stride);
#pragma unroll 1
    for (int gate = 0; gate < mix.gates(); gate += kRoundGates)
      project_tokens(mix, blockIdx.x, weights, tokens, first, gate);
  }
}

// Computes the next join's gates. One warp runs it, whose lane l sums and keeps gate l.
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

// A token's `pre` gates, which each warp computes for itself. The constructor reads only weights.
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
    for (int mask = kWarp / 2; mask >= kStreams; mask /= 2) {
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
  return {mix.residual(row, 0), mix.width(), 4 * static_cast<int>(i * kThreads + threadIdx.x)};
}

// RMSNorm of a token's weighted streams. A warp has every eighth slice, and the squares are added
// as a cluster must: over each slice first. The constructor reads only weights.
class SlicedNorm {
 public:
  static constexpr int kHeld = 4;  // Slices in a warp's registers. Any more are read twice.

  GPU_INLINE explicit SlicedNorm(const Mix& mix) : mix_(mix) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = weight(i);
  }

  GPU_INLINE void apply(int row, const Columns (&x)[kHeld], const PreGates& pre) {
    const auto rest = [&](int i) { return row_share(mix_, row, i).weighed(pre.at); };
    float squares[2 * kHeld] = {};  // Before the norm's weights, then after.
    const auto add = [&](int i, float4 h, float4 by) {
      const float4 weighted = times(h, by);
      squares[i] = add_dot(squares[i], h, h);
      squares[kHeld + i] = add_dot(squares[kHeld + i], weighted, weighted);
      return weighted;
    };
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = add(i, x[i].weighed(pre.at), held_[i]);
    for (int i = kHeld; column(i) < mix_.width(); ++i) add(0, rest(i), weight(i));
    const float2 totals = over_slices(squares);

    const float gain = norm_gain(mix_.norm, totals.x, mix_.width());
    const float row_scale = row_scale_for(gain * sqrtf(totals.y));
    const auto write = [&](int i, float4 weighted) {
      const float4 h = scaled(__fdividef(gain, row_scale), weighted);
      if (column(i) < mix_.normed.stride)
        store(mix_.normed.row(row) + column(i),
              uint2{pack_halves(h.x, h.y), pack_halves(h.z, h.w)});
    };
#pragma unroll
    for (int i = 0; i < kHeld; ++i) write(i, held_[i]);
    for (int i = kHeld; column(i) < mix_.normed.stride; ++i) write(i, times(rest(i), weight(i)));
    if (threadIdx.x == 0) mix_.normed.row_scales[row] = row_scale;
  }

 private:
  GPU_INLINE static int column(int i) { return slice_column(i * kWarps + warp_id()); }
  GPU_INLINE static float4 times(float4 a, float4 b) {
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
  }

  GPU_INLINE float4 weight(int i) const {
    if (mix_.norm.weight == nullptr || column(i) >= mix_.width()) return {1, 1, 1, 1};
    return load<float4>(mix_.norm.weight + column(i));
  }

  GPU_INLINE static float2 over_slices(const float (&squares)[2 * kHeld]) {
    constexpr int kLanesEach = kWarp / (2 * kHeld);
    __shared__ float of_slice[2 * kHeld][kWarps];
    const float own = deal_sums(squares);
    if (lane_id() % kLanesEach == 0) of_slice[lane_id() / kLanesEach][warp_id()] = own;
    __syncthreads();
    float before = 0;
    float after = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      before += of_slice[i][lane_id() % kWarps];
      after += of_slice[kHeld + i][lane_id() % kWarps];
    }
    return {warp_reduce<kWarps>(before, Sum{}), warp_reduce<kWarps>(after, Sum{})};
  }

  const Mix& mix_;
  float4 held_[kHeld];
};

constexpr int gate_blocks(const Mix& mix) { return ceil_div(mix.rows(), kWarps); }

// The first blocks write gates. Any others start from the last token, which L2 may still hold.
__global__ void __launch_bounds__(kThreads, 2) weigh_kernel(Mix mix) {
  start_next_kernel();
  if (static_cast<int>(blockIdx.x) < gate_blocks(mix)) {
    const int token = blockIdx.x * kWarps + warp_id();
    if (token < mix.rows()) write_gates(mix, token);
    return;
  }
  const int row = gridDim.x - 1 - blockIdx.x;
  SlicedNorm norm(mix);
  PreGates pre(mix);
  await_inputs();
  Columns held[SlicedNorm::kHeld];
#pragma unroll
  for (int i = 0; i < SlicedNorm::kHeld; ++i) held[i] = row_share(mix, row, i);
  pre.find(mix, row);
  norm.apply(row, held, pre);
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

void find_gates(Stream& stream, const Mix& mix) {
  stream.launch(weigh_kernel, {dim3(gate_blocks(mix)), kThreads}, mix);
}

void run_mix(Stream& stream, const Mix& mix) {
  if (mix.rows() <= kFewTokens) {
    stream.note("streams/few");
    stream.launch(join_few_kernel, {dim3(mix.slices(), mix.rows()), kThreads}, mix);
  } else {
    stream.note("streams/many");
    const int blocks_each =
        std::clamp(2 * stream.multiprocessors / mix.slices(), 1, ceil_div(mix.rows(), kWarpTokens));
    stream.launch(join_many_kernel, {dim3(mix.slices(), blocks_each), kThreads}, mix);
  }
  if (mix.merges())
    stream.launch(merge_kernel, {dim3(mix.rows(), ceil_div(mix.width(), 4 * kThreads)), kThreads},
                  mix);
  else
    stream.launch(weigh_kernel, {dim3(gate_blocks(mix) + mix.rows()), kThreads}, mix);
}

}  // namespace tessera::gpu
