// A gated hyper-connection mix in decode: one kernel for each GEMM, with all the rest fused in.
//
// Shapes    down [rank + 4, 4 x width], up [4 x width, rank]; width <= 3,072, rank <= 320
// Work      A block of `down` takes one strip and one stream, so 324 rows make 84 blocks. A block
//           of `up` takes 16 columns of the result, with a warp for each stream. Both hold all
//           their weights in registers before they wait for their inputs.
// Method    A lone token needs no kernel for its join: each block of `down` joins its stream for
//           itself. For more tokens, a kernel does that once. Either way `up` joins again for its
//           columns, and writes them.
// Numerics  f16 operands with a scale for each 256 columns, and f32 sums. The norm's gain comes
//           last. Both kernels for `down` add in one order, so a token has the same bits in either.
// Roofline  13 MB of f16 weights at a width of 2,560: 4.4 us at 3 TB/s.
#include <stdexcept>

#include "kernels/arch/cuda/mma.cuh"
#include "kernels/device/gpu/kernel_set.h"
#include "kernels/gemm/cuda/held_weights.cuh"
#include "kernels/hyper_connections/gpu/gated_mix.cuh"
#include "kernels/hyper_connections/gpu/mix.h"

namespace tessera::gpu {
namespace {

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
  float gate;               // Of the join. `up` overwrites the original.
  float gain;               // Of the norm.
  float squares;            // Of n.
  float scales[kMaxWarps];  // Of each warp's columns. Not for a lone token.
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

// A warp's columns of one token's stream, joined and times the norm's weights. Lanes 4g to 4g + 3
// hold 32 of them. Two kernels must agree on this, so it leaves the compiler nothing to contract.
class JoinedColumns {
 public:
  static constexpr int kPairs = 4;

  // Reads only weights.
  GPU_INLINE explicit JoinedColumns(const GatedMix& mix) : mix_(mix) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      values_[i] = read(mix.norm.weight + own_stream() * mix.width(), i);
  }

  GPU_INLINE static int own_stream() { return blockIdx.y; }
  GPU_INLINE static int column(int i) {
    return warp_id() * kWarpCols + lane_id() / 4 * 32 + lane_id() % 4 * 2 + 8 * i;
  }

  GPU_INLINE void join(size_t row) {
    const HyperConnections& streams = mix_.streams;
    gate_ = streams.fresh ? 1 : streams.gates.data[row * kStreams + own_stream()];
    float plain = 0, weighted = 0;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 old = read(mix_.residual(row, own_stream()), i, !streams.fresh);
      const float2 branch = read(streams.branch.data + row * mix_.width(), i);
      const float2 x{fmaf(gate_, branch.x, old.x), fmaf(gate_, branch.y, old.y)};
      values_[i] = {values_[i].x * x.x, values_[i].y * x.y};
      plain = fmaf(x.y, x.y, fmaf(x.x, x.x, plain));
      weighted = fmaf(values_[i].y, values_[i].y, fmaf(values_[i].x, values_[i].x, weighted));
    }
    const float2 squares{warp_reduce(plain, Sum{}), warp_reduce(weighted, Sum{})};
    if (lane_id() == 0) *squares_of(warp_id()) = squares;
    scale_ = row_scale_for(sqrtf(squares.y));
  }

  GPU_INLINE float scale() const { return scale_; }
  GPU_INLINE uint32_t halves(int i) const {
    const float factor = __fdividef(1, scale_);
    return pack_halves(values_[i].x * factor, values_[i].y * factor);
  }

  // After a barrier. Gives the norm's gain, and fills in `share` for `up` if it `writes`.
  GPU_INLINE float finish(Share& share, bool writes) const {
    float2 squares{0, 0};
#pragma unroll
    for (int warp = 0; warp < kMaxWarps; ++warp)
      if (warp * kWarp < blockDim.x)
        squares = {squares.x + squares_of(warp)->x, squares.y + squares_of(warp)->y};
    const float gain = rsqrtf(__fadd_rn(__fdividef(squares.x, mix_.width()), mix_.norm.eps));
    if (writes) {
      share.gate = gate_;
      share.gain = gain;
      share.squares = squares.y * gain * gain;
    }
    return gain;
  }

 private:
  GPU_INLINE static float2* squares_of(int warp) {
    __shared__ float2 of_warp[kMaxWarps];
    return of_warp + warp;
  }

  GPU_INLINE float2 read(const float* row, int i, bool wanted = true) const {
    return wanted && column(0) < mix_.width() ? load<float2>(row + column(i)) : float2{0, 0};
  }

  const GatedMix& mix_;
  float2 values_[kPairs];
  float gate_ = 0, scale_ = 0;
};

// For a lone token. Lanes 4g to 4g + 3 give column g of the B operand of steps 2g and 2g + 1.
__global__ void __launch_bounds__(kMaxWarps* kWarp)
    join_down_kernel(const __grid_constant__ Problem p) {
  __shared__ float of_warp[kMaxWarps][kTileRows];
  start_next_kernel();
  const DownStrip own(p);
  JoinedColumns x(p.mix);
  await_inputs();

  x.join(0);
  const uint32_t halves[] = {x.halves(0), x.halves(1), x.halves(2), x.halves(3)};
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
    if (lane_id() % 4 == 0) of_warp[warp_id()][lane_id() / 2 + side] = sum * x.scale();
  }
  __syncthreads();

  if (threadIdx.x >= kTileRows) return;
  float total = 0;
#pragma unroll
  for (int warp = 0; warp < kMaxWarps; ++warp)
    if (warp * kWarp < blockDim.x) total += of_warp[warp][threadIdx.x];
  Share& share = p.shares[x.own_stream()];
  own.write(share, threadIdx.x, total * x.finish(share, blockIdx.x + threadIdx.x == 0));
}

// A block for each token and stream. It leaves the operand of down_kernel in `normed`.
__global__ void __launch_bounds__(kMaxWarps* kWarp) join_kernel(const __grid_constant__ Problem p) {
  const GatedMix& mix = p.mix;
  start_next_kernel();
  JoinedColumns x(mix);
  await_inputs();

  x.join(blockIdx.x);
  uint16_t* out = mix.normed.row(blockIdx.x) + x.own_stream() * mix.width();
#pragma unroll
  for (int i = 0; i < x.kPairs; ++i)
    if (x.column(0) < mix.width()) store(out + x.column(i), x.halves(i));
  Share& share = p.shares[blockIdx.x * kStreams + x.own_stream()];
  if (lane_id() == 0) share.scales[warp_id()] = x.scale();
  __syncthreads();
  if (threadIdx.x == 0) x.finish(share, true);
}

// A warp's sums in the order of join_down_kernel: each step alone, and then a tree.
GPU_INLINE Sums<float> multiply_steps(const HeldWeights<kWarpTiles>& weights,
                                      SharedTile<2 * kWarpCols> tile) {
  static_assert(HeldWeights<kWarpTiles>::kSteps == 16);
  const auto add = [](Sums<float> a, const Sums<float>& b) GPU_INLINE_LAMBDA {
#pragma unroll
    for (int e = 0; e < kLaneSums; ++e) a.at[e] += b.at[e];
    return a;
  };
  const auto one = [&](int step) GPU_INLINE_LAMBDA {
    Sums<float> sums{};
    Mma::multiply(sums, weights.steps[step], Mma::load_right(tile, 0, 2 * step));
    return sums;
  };
  const auto four = [&](int first) GPU_INLINE_LAMBDA {
    return add(add(one(first), one(first + 2)), add(one(first + 1), one(first + 3)));
  };
  return add(add(four(0), four(8)), add(four(4), four(12)));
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
  const Sums<float> sums = multiply_steps(own.weights, tile);
  __syncwarp();
#pragma unroll
  for (int e = 0; e < kLaneSums; ++e)
    sums_of(warp_id())[Mma::col(e) * kTileRows + lane_id() / 4 * 2 + Mma::row_slot(e)] = sums.at[e];
  __syncthreads();

  for (int i = threadIdx.x; i < tokens * kTileRows; i += blockDim.x) {
    Share& share = p.shares[(first + i / kTileRows) * kStreams + blockIdx.y];
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kMaxWarps; ++warp)
      if (warp * kWarp < blockDim.x) total += __fmul_rn(sums_of(warp)[i], share.scales[warp]);
    own.write(share, i % kTileRows, total * share.gain);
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

// A token's join, for one column. Gives n divided by its row scale.
GPU_INLINE void join_column(const Problem& p, size_t row, int col, float (&normed)[kStreams]) {
  const GatedMix& mix = p.mix;
  const Share* shares = p.shares + row * kStreams;
  const float branch = mix.streams.branch.data[row * mix.width() + col];
  float x[kStreams];
  float squares = 0;
#pragma unroll
  for (int s = 0; s < kStreams; ++s) {
    x[s] = fmaf(shares[s].gate, branch, mix.streams.fresh ? 0 : mix.residual(row, s)[col]);
    normed[s] = x[s] * shares[s].gain * mix.norm.weight[s * mix.width() + col];
    squares += shares[s].squares;
  }
  const float row_scale = row_scale_for(sqrtf(squares));
#pragma unroll
  for (int s = 0; s < kStreams; ++s) {
    mix.residual(row, s)[col] = x[s];
    normed[s] = __fdividef(normed[s], row_scale);
  }
  if (col == 0) mix.out.row_scales[row] = row_scale * GatedMix::kOutScale;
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
  if (own < tokens) join_column(p, first + own, col, normed);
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
  if (!stream.decodes() || warps > kMaxWarps || down.size() > 2 || !mix.can_hold(up)) return false;
  if (sizeof(Share) * kStreams * mix.rows() > kMinScratchBytes)
    throw std::runtime_error("a decode pass has too many rows for a gated hyper-connection");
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
    stream.launch(join_kernel, {dim3(mix.rows(), kStreams), warps * kWarp}, p);
    stream.launch(down_kernel, {blocks, warps * kWarp, warps * kWarpBytes}, p);
  }
  stream.launch(up_kernel,
                {dim3(mix.width() / kTileRows, ceil_div(mix.rows(), kUpTokens)), kUpThreads}, p);
  return true;
}

}  // namespace tessera::gpu
