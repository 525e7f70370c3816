// The router's GEMV in decode.
//
// Work      One block for each pair of the router's rows and a few tokens, with four threads for
//           each step. The weights of a row of up to 4,096 are in registers before the input is
//           ready. The first blocks normalise the experts' input instead, which saves a kernel.
// Numerics  f16 weights, f32 or f16 activations, f32 sums in a fixed order.
#include <algorithm>

#include "kernels/moe/gpu/expert_kernels.h"
#include "kernels/norm/gpu/norm.cuh"
#include "kernels/quant/gpu/tiles.cuh"

namespace tessera::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kHeld = 4;
constexpr int kPassCols = kThreads / 4 * kStepCols;
constexpr int kMaxBlockTokens = 8;

struct Scoring {
  Normed source;
  HalfRows x;
  Segment router;
  Tensor logits;
  int block_tokens;
  Normed for_experts;
  HalfRows normed;  // Its workspace. No rows if there is nothing to do.
};

// A thread's share of kHeld passes over two rows, from column `first` on.
template <bool kNormed>
class Share {
 public:
  GPU_INLINE Share(const Scoring& p, int row, int first)
      : p_(p),
        cols_(kNormed ? p.source.x.cols : p.x.stride),
        own_col_(first + threadIdx.x / 4 * kStepCols + quad_column(threadIdx.x, 0)) {
    const int lane = row % kTileRows * 2 + threadIdx.x % 4;
    const auto* strip = reinterpret_cast<const Words<4>*>(p.router.strip(row / kTileRows));
#pragma unroll
    for (int n = 0; n < 2 * kHeld; ++n) {
      if (n % 2 == 0) weights_[n / 2] = strip[min(col(n), cols_ - 1) / kStepCols * kWarp + lane];
      norms_[n] = read(kNormed ? p.source.norm.weight : nullptr, n, 1);
    }
  }

  // The two rows' sums, and that of the token's squares.
  GPU_INLINE float3 sums(int token) const {
    float2 values[2 * kHeld];
#pragma unroll
    for (int n = 0; n < 2 * kHeld; ++n)
      values[n] =
          kNormed ? read(p_.source.x.data + token * cols_, n, 0)
                  : unpack_halves(col(n) < cols_ ? load<uint32_t>(p_.x.row(token) + col(n)) : 0);
    float3 sums{0, 0, 0};
#pragma unroll
    for (int n = 0; n < 2 * kHeld; ++n) {
      const auto add = [](float& sum, float2 a, float2 b) {
        sum = fmaf(a.x, b.x, fmaf(a.y, b.y, sum));
      };
      const float2 weighted{values[n].x * norms_[n].x, values[n].y * norms_[n].y};
      add(sums.x, weighted, unpack_halves(weights_[n / 2].at[n % 2 * 2]));
      add(sums.y, weighted, unpack_halves(weights_[n / 2].at[n % 2 * 2 + 1]));
      add(sums.z, values[n], values[n]);
    }
    return sums;
  }

 private:
  GPU_INLINE int col(int n) const { return own_col_ + n / 2 * kPassCols + n % 2 * 8; }
  GPU_INLINE float2 read(const float* values, int n, float otherwise) const {
    return values != nullptr && col(n) < cols_ ? load<float2>(values + col(n))
                                               : float2{otherwise, otherwise};
  }

  const Scoring& p_;
  const int cols_, own_col_;
  Words<4> weights_[kHeld];
  float2 norms_[2 * kHeld];
};

template <bool kNormed>
GPU_INLINE void score(const Scoring& p, int row) {
  __shared__ float of_warp[kMaxBlockTokens][kThreads / kWarp][3];
  const int cols = kNormed ? p.source.x.cols : p.x.stride;
  const int first_token = blockIdx.y * p.block_tokens;
  const int tokens = min(p.logits.rows - first_token, p.block_tokens);
#pragma unroll 1
  for (int first = 0; first < cols; first += kHeld * kPassCols) {
    const Share<kNormed> share(p, row, first);
    await_inputs();
#pragma unroll 1
    for (int i = 0; i < tokens; ++i) {
      const float3 own = share.sums(first_token + i);
      const float3 sums{warp_reduce(own.x, Sum{}), warp_reduce(own.y, Sum{}),
                        warp_reduce(own.z, Sum{})};
      if (lane_id() >= 3) continue;
      float& total = of_warp[i][warp_id()][lane_id()];
      total = (first > 0 ? total : 0) + (lane_id() == 0   ? sums.x
                                         : lane_id() == 1 ? sums.y
                                                          : sums.z);
    }
  }
  const int i = threadIdx.x / 2, side = threadIdx.x % 2;
  const bool finishes = i < tokens && row + side < p.logits.cols;
  const float row_scale = !kNormed && finishes ? p.x.row_scales[first_token + i] : 1;
  sync_first_threads(kThreads);
  if (!finishes) return;
  float total = 0, squares = 0;
  for (const auto& share : of_warp[i]) total += share[side], squares += share[2];
  p.logits.data[(first_token + i) * p.logits.cols + row + side] =
      total * (kNormed ? norm_gain(p.source.norm, squares, cols) : row_scale);
}

// The grid is (pair of rows, tokens), after a block for each of those tokens that is normalised.
template <bool kNormed>
__global__ void __launch_bounds__(RowShare::kMaxThreads) score_kernel(Scoring p) {
  start_next_kernel();
  const int norm_blocks = p.normed.rows > 0 ? p.block_tokens : 0;
  if (blockIdx.x >= norm_blocks) {
    if (threadIdx.x < kThreads) score<kNormed>(p, 2 * (blockIdx.x - norm_blocks));
    return;
  }
  const int token = blockIdx.y * p.block_tokens + blockIdx.x;
  const int threads = RowShare::threads_for(p.normed.stride);
  if (token >= p.normed.rows || threadIdx.x >= threads) return;
  const float row_scale =
      normalise_row(p.for_experts, token, true, p.normed.row(token), p.normed.stride, threads);
  if (threadIdx.x == 0) p.normed.row_scales[token] = row_scale;
}

}  // namespace

void score_rows(Stream& stream, const Normed& source, const HalfRows& x, const Segment& router,
                Tensor logits, const Normed& for_experts) {
  const int pairs = ceil_div(logits.cols, 2);
  const Scoring p{
      source,
      x,
      router,
      logits,
      std::clamp(pairs * logits.rows / (4 * stream.multiprocessors), 1, kMaxBlockTokens),
      for_experts,
      for_experts.x.data != nullptr ? HalfRows::of(for_experts.workspace) : HalfRows{}};
  const dim3 blocks(pairs + (p.normed.rows > 0 ? p.block_tokens : 0),
                    ceil_div(logits.rows, p.block_tokens));
  stream.launch(source.x.data != nullptr ? score_kernel<true> : score_kernel<false>,
                {blocks, std::max(kThreads, RowShare::threads_for(p.normed.stride))}, p);
}

}  // namespace tessera::gpu
