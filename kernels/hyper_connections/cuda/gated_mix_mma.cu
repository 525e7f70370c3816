// A gated hyper-connection mix of a few tokens: one kernel for each GEMM, with all the rest fused
// in.
//
// Shapes    down [rank + 4, 4 x width], up [4 x width, rank]; width <= 3,072, rank <= 320
// Work      A block of `down` takes one strip and one stream, so 324 rows make 84 blocks. A block
//           of `up` takes 16 columns of the result, with a warp for each stream. Both hold all
//           their weights in registers before they wait for their inputs.
// Method    A lone token needs no kernel for its join. Each block of `down` joins and normalises
//           its stream for itself, and `up` does so again for its columns and writes them.
// Numerics  f16 operands, f32 sums, added in a fixed order.
// Roofline  13 MB of f16 weights at a width of 2,560: 4.4 us at 3 TB/s.
#include "kernels/arch/cuda/mma.cuh"
#include "kernels/gemm/cuda/held_weights.cuh"
#include "kernels/hyper_connections/gpu/gated_mix.cuh"
#include "kernels/hyper_connections/gpu/mix.h"

namespace tessera::gpu {
namespace {

constexpr int kMaxTokens = 32;

constexpr int kWarpTiles = 4;
constexpr int kWarpCols = kWarpTiles * kTileCols;
constexpr int kMaxWarps = 12;
constexpr int kDownTokens = 16;
constexpr int kWarpBytes = kDownTokens * 2 * kWarpCols;

constexpr int kUpTokens = 8;
constexpr int kUpThreads = kStreams * kWarp;

// What `down` leaves for one token and stream.
struct alignas(16) Share {
  float low[kMaxHeldRank + kStreams];
  // Only for a lone token.
  float gate;     // Of the join. `up` overwrites the original.
  float gain;     // Of the norm.
  float squares;  // Of n.
};

struct Problem {
  GatedMix mix;
  Segment down[2];
  int first_strips;  // Those of down[0].
  Segment up;
  Share* shares;  // [token, stream]
};

// One block's strip of `down`, and its warp's part of that.
struct DownStrip {
  GPU_INLINE explicit DownStrip(const Problem& p)
      : segment(p.down[blockIdx.x >= p.first_strips]),
        strip(blockIdx.x - (blockIdx.x >= p.first_strips ? p.first_strips : 0)) {
    weights.read(segment, strip, blockIdx.y * p.mix.width() / kTileCols + warp_id() * kWarpTiles);
  }

  GPU_INLINE void write(Share& share, int row, float value) const {
    row += strip * kTileRows;
    if (row < segment.rows) share.low[segment.first_row + row] = value;
  }

  const Segment& segment;
  int strip;
  HeldWeights<kWarpTiles> weights;
};

// Lanes 4g to 4g + 3 hold 32 of the warp's columns, as column g of the B operand of their steps.
__global__ void __launch_bounds__(kMaxWarps* kWarp)
    join_down_kernel(const __grid_constant__ Problem p) {
  enum { kSquares = kTileRows, kWeighted, kValues };
  __shared__ float of_warp[kMaxWarps][kValues];
  const GatedMix& mix = p.mix;
  const int hc_stream = blockIdx.y;
  start_next_kernel();
  const DownStrip own(p);
  const int col = warp_id() * kWarpCols + lane_id() / 4 * 32 + lane_id() % 4 * 2;
  const auto read = [&](const float* row, int i, bool wanted = true) {
    return wanted && col < mix.width() ? load<float2>(row + col + 8 * i) : float2{0, 0};
  };
  float2 values[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] = read(mix.norm.weight + hc_stream * mix.width(), i);
  await_inputs();

  const float gate = mix.streams.fresh ? 1 : mix.streams.gates.data[hc_stream];
  float squares = 0, weighted = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 old = read(mix.residual(0, hc_stream), i, !mix.streams.fresh);
    const float2 branch = read(mix.streams.branch.data, i);
    const float2 x{fmaf(gate, branch.x, old.x), fmaf(gate, branch.y, old.y)};
    values[i] = {values[i].x * x.x, values[i].y * x.y};
    squares += x.x * x.x + x.y * x.y;
    weighted += values[i].x * values[i].x + values[i].y * values[i].y;
  }
  squares = warp_reduce(squares, Sum{});
  weighted = warp_reduce(weighted, Sum{});
  const float row_scale = row_scale_for(sqrtf(weighted));
  const float scale = __fdividef(1, row_scale);
  uint32_t halves[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) halves[i] = pack_halves(values[i].x * scale, values[i].y * scale);

  float sums[2][4] = {};
#pragma unroll
  for (int step = 0; step < own.weights.kSteps; ++step) {
    const bool holds = lane_id() / 4 == step / 2;
    mma_m16n8k16(sums[step % 2], own.weights.steps[step], holds ? halves[step % 2 * 2] : 0,
                 holds ? halves[step % 2 * 2 + 1] : 0);
  }
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const float sum = warp_reduce<4>(
        sums[0][2 * side] + sums[0][2 * side + 1] + (sums[1][2 * side] + sums[1][2 * side + 1]),
        Sum{});
    if (lane_id() % 4 == 0) of_warp[warp_id()][lane_id() / 2 + side] = sum * row_scale;
  }
  if (lane_id() < 2) of_warp[warp_id()][kSquares + lane_id()] = lane_id() == 0 ? squares : weighted;
  __syncthreads();

  if (threadIdx.x >= kValues) return;
  float total = 0;
  squares = 0;
#pragma unroll
  for (int warp = 0; warp < kMaxWarps; ++warp) {
    if (warp * kWarp >= blockDim.x) continue;
    total += of_warp[warp][threadIdx.x];
    squares += of_warp[warp][kSquares];
  }
  const float gain = rsqrtf(__fdividef(squares, mix.width()) + mix.norm.eps);
  Share& share = p.shares[hc_stream];
  if (threadIdx.x < kTileRows) own.write(share, threadIdx.x, total * gain);
  if (threadIdx.x != kWeighted || blockIdx.x != 0) return;
  share.gate = gate;
  share.gain = gain;
  share.squares = total * gain * gain;
}

// The grid's z is a run of kDownTokens. Each warp's shared memory takes its columns of them, and
// then its sums.
__global__ void __launch_bounds__(kMaxWarps* kWarp) down_kernel(const __grid_constant__ Problem p) {
  const GatedMix& mix = p.mix;
  const int first = blockIdx.z * kDownTokens;
  const int tokens = min(kDownTokens, mix.rows() - first);
  const auto sums_of = [](int warp) {
    return reinterpret_cast<float*>(dynamic_shared() + warp * kWarpBytes);
  };
  start_next_kernel();
  const DownStrip own(p);
  await_inputs();

  const SharedTile<2 * kWarpCols> tile{dynamic_shared() + warp_id() * kWarpBytes};
  const int col = warp_id() * kWarpCols + lane_id() * 8;
  const int start = blockIdx.y * mix.width() + min(col, mix.width() - 8);
  for (int token = 0; token < tokens; ++token)
    copy_async(tile.at(token, lane_id()), mix.normed.row(first + token) + start, col < mix.width());
  commit_copies();
  await_copies<0>();
  __syncwarp();
  Sums<float> sums{};
#pragma unroll
  for (int step = 0; step < own.weights.kSteps; ++step)
    Mma::multiply(sums, own.weights.steps[step], Mma::load_right(tile, 0, 2 * step));
  __syncwarp();
#pragma unroll
  for (int e = 0; e < kLaneSums; ++e)
    sums_of(warp_id())[Mma::col(e) * kTileRows + lane_id() / 4 * 2 + Mma::row_slot(e)] = sums.at[e];
  __syncthreads();

  for (int i = threadIdx.x; i < tokens * kTileRows; i += blockDim.x) {
    const int token = first + i / kTileRows;
    const float row_scale = mix.normed.row_scales[token];
    float total = 0;
    for (int warp = 0; warp * kWarp < blockDim.x; ++warp) total += sums_of(warp)[i];
    own.write(p.shares[token * kStreams + blockIdx.y], i % kTileRows, total * row_scale);
  }
}

// One warp writes silu(low / kStreams), padded with zeros, and gives its row scale.
GPU_INLINE float activate_token(const Share* shares, int rank, uint32_t* low_act) {
  float2 values[kHeldRankTiles];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kHeldRankTiles; ++i) {
    const int col = i * kTileCols + 2 * lane_id();
    float2 low{0, 0};
#pragma unroll
    for (int s = 0; s < kStreams; ++s) {
      const auto share = load<float2>(shares[s].low + col);
      low = {low.x + share.x, low.y + share.y};
    }
    values[i] = {low_activation(col < rank ? low.x : 0),
                 low_activation(col + 1 < rank ? low.y : 0)};
    squares += values[i].x * values[i].x + values[i].y * values[i].y;
  }
  const float row_scale = row_scale_for(sqrtf(warp_reduce(squares, Sum{})));
  const float scale = __fdividef(1, row_scale);
#pragma unroll
  for (int i = 0; i < kHeldRankTiles; ++i)
    low_act[i * kWarp + lane_id()] = pack_halves(values[i].x * scale, values[i].y * scale);
  return row_scale;
}

// A lone token's join, for one column. Gives n divided by its row scale.
GPU_INLINE void join_column(const Problem& p, int col, float (&normed)[kStreams]) {
  const GatedMix& mix = p.mix;
  const float branch = mix.streams.branch.data[col];
  float x[kStreams];
  float squares = 0;
#pragma unroll
  for (int s = 0; s < kStreams; ++s) {
    x[s] = fmaf(p.shares[s].gate, branch, mix.streams.fresh ? 0 : mix.residual(0, s)[col]);
    normed[s] = x[s] * p.shares[s].gain * mix.norm.weight[s * mix.width() + col];
    squares += p.shares[s].squares;
  }
  const float row_scale = row_scale_for(sqrtf(squares));
#pragma unroll
  for (int s = 0; s < kStreams; ++s) {
    mix.residual(0, s)[col] = x[s];
    normed[s] = __fdividef(normed[s], row_scale);
  }
  if (col == 0) mix.out.row_scales[0] = row_scale * GatedMix::kOutScale;
}

// The grid's y is a run of kUpTokens. A thread finishes one column of one token. Those of the first
// token are in the last warp, so that for a lone token they do not wait for the warp that computes
// its SiLU.
__global__ void __launch_bounds__(kUpThreads) up_kernel(const __grid_constant__ Problem p) {
  __shared__ __align__(16) uint32_t low_act[kUpTokens][(kMaxHeldRank + 8) / 2];
  __shared__ float row_scales[kUpTokens];
  __shared__ float logits[kStreams][kUpTokens][kTileRows];
  const GatedMix& mix = p.mix;
  const int first = blockIdx.y * kUpTokens;
  const int tokens = min(kUpTokens, mix.rows() - first);
  const int own = kUpTokens - 1 - threadIdx.x / kTileRows;
  const int col = blockIdx.x * kTileRows + threadIdx.x % kTileRows;
  start_next_kernel();
  HeldWeights<kHeldRankTiles> weights;
  weights.read(p.up, warp_id() * gridDim.x + blockIdx.x, 0);
  await_inputs();

  float normed[kStreams] = {};
  if (own < tokens && mix.rows() == 1) {
    join_column(p, col, normed);
  } else if (own < tokens) {
#pragma unroll
    for (int s = 0; s < kStreams; ++s)
      normed[s] = from_half(mix.normed.row(first + own)[s * mix.width() + col]);
  }
#pragma unroll 1
  for (int token = warp_id(); token < tokens; token += kStreams) {
    const Share* shares = p.shares + (first + token) * kStreams;
    const bool injects = blockIdx.x == 0 && mix.rank + lane_id() < mix.low.cols;
    float inject = 0;
#pragma unroll
    for (int s = 0; s < kStreams; ++s) inject += injects ? shares[s].low[mix.rank + lane_id()] : 0;
    const float row_scale = activate_token(shares, mix.rank, low_act[token]);
    if (lane_id() == 0) row_scales[token] = row_scale;
    if (injects)
      mix.streams.gates.data[(first + token) * kStreams + lane_id()] = injection_gate(inject);
  }
  __syncthreads();

  float sums[2][4] = {};
#pragma unroll
  for (int step = 0; step < weights.kSteps; step += 2) {
    const uint4 b = load_matrices(&low_act[lane_id() % 8][step * 8 + lane_id() / 8 * 4]);
    mma_m16n8k16(sums[0], weights.steps[step], b.x, b.y);
    mma_m16n8k16(sums[1], weights.steps[step + 1], b.z, b.w);
  }
#pragma unroll
  for (int e = 0; e < 4; ++e)
    logits[warp_id()][lane_id() % 4 * 2 + e % 2][lane_id() / 4 * 2 + e / 2] =
        sums[0][e] + sums[1][e];
  __syncthreads();

  if (own >= tokens) return;
  float sum = 0;
#pragma unroll
  for (int s = 0; s < kStreams; ++s)
    sum += fast_sigmoid(logits[s][own][threadIdx.x % kTileRows] * row_scales[own]) * normed[s];
  mix.out.row(first + own)[col] = to_half(sum * GatedMix::kSumToOut);
}

}  // namespace

bool try_gated_mix_mma(Stream& stream, const GatedMix& mix, std::span<const Segment> down,
                       std::span<const Segment> up) {
  const int warps = ceil_div(mix.width(), kWarpCols);
  if (mix.rows() > kMaxTokens || warps > kMaxWarps || down.size() > 2 || !mix.can_hold(up))
    return false;
  stream.note("gated_streams/mma");
  const Problem p{.mix = mix,
                  .down = {down.front(), down.back()},
                  .first_strips = ceil_div(down.front().rows, kTileRows),
                  .up = up.front(),
                  .shares = static_cast<Share*>(stream.scratch)};
  const int strips = p.first_strips + (down.size() > 1 ? ceil_div(down[1].rows, kTileRows) : 0);
  const dim3 blocks(strips, kStreams, ceil_div(mix.rows(), kDownTokens));
  if (mix.rows() == 1) {
    stream.launch(join_down_kernel, {blocks, warps * kWarp}, p);
  } else {
    join_and_normalise(stream, mix);
    stream.launch(down_kernel, {blocks, warps * kWarp, warps * kWarpBytes}, p);
  }
  stream.launch(up_kernel,
                {dim3(mix.width() / kTileRows, ceil_div(mix.rows(), kUpTokens)), kUpThreads}, p);
  return true;
}

}  // namespace tessera::gpu
