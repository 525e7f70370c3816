// The router's GEMV in decode.
//
// Work      One block for a pair of the router's rows and a token or, in a wide batch, for four of
//           each, with four threads for each step. With one token, the weights of a row of up to
//           4,096 are in registers before the input is ready. The first blocks normalise the
//           experts' input instead, which saves a kernel.
// Numerics  f16 weights, f32 or f16 activations, f32 sums in an order that all blocks share.
#include <algorithm>

#include "kernels/moe/gpu/expert_kernels.h"
#include "kernels/norm/gpu/norm.cuh"
#include "kernels/quant/gpu/tiles.cuh"

namespace tessera::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kPassCols = kThreads / 4 * kStepCols;
constexpr int kChainPasses = 4;  // That a thread adds up before its warp does.
constexpr int kWideSide = 4;

struct Scoring {
  Normed source;
  HalfRows x;
  Segment router;
  Tensor logits;
  Normed for_experts;
  HalfRows normed;  // Its workspace. No rows if there is nothing to do.
};

// For kSide tokens and as many pairs of rows.
template <int kSide>
struct RouterSums {
  static constexpr int kRows = 2 * kSide, kLogits = kSide * kRows;

  float logits[kLogits];  // [token, row]
  float squares[kSide];
};

// A thread's share of kPasses passes over the block's rows, from column `first` on.
template <bool kNormed, int kSide>
class Share {
 public:
  static constexpr int kPasses = kSide == 1 ? kChainPasses : 1;

  GPU_INLINE Share(const Scoring& p, int row, int first)
      : p_(p),
        cols_(kNormed ? p.source.x.cols : p.x.stride),
        own_col_(first + threadIdx.x / 4 * kStepCols + quad_column(threadIdx.x, 0)) {
    const int lane = row % kTileRows * 2 + threadIdx.x % 4;
    const auto* strip = reinterpret_cast<const Words<4>*>(p.router.strip(row / kTileRows));
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int pair = 0; pair < kSide; ++pair)
        weights_[pass][pair] =
            strip[min(col(2 * pass), cols_ - 1) / kStepCols * kWarp + lane + 4 * pair];
    }
#pragma unroll
    for (int n = 0; n < 2 * kPasses; ++n)
      norms_[n] = read(kNormed ? p.source.norm.weight : nullptr, n, 1);
  }

  GPU_INLINE void add_to(RouterSums<kSide>& sums, int first_token) const {
    float2 values[kSide][2 * kPasses];
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
#pragma unroll
      for (int n = 0; n < 2 * kPasses; ++n)
        values[i][n] = read_input(min(first_token + i, p_.logits.rows - 1), n);
    }
    const auto add = [](float& sum, float2 a, float2 b) {
      sum = fmaf(a.x, b.x, fmaf(a.y, b.y, sum));
    };
#pragma unroll
    for (int n = 0; n < 2 * kPasses; ++n) {
      float2 weighted[kSide];
#pragma unroll
      for (int i = 0; i < kSide; ++i) {
        add(sums.squares[i], values[i][n], values[i][n]);
        weighted[i] = {values[i][n].x * norms_[n].x, values[i][n].y * norms_[n].y};
      }
#pragma unroll
      for (int row = 0; row < 2 * kSide; ++row) {
        const float2 weights = unpack_halves(weights_[n / 2][row / 2].at[n % 2 * 2 + row % 2]);
#pragma unroll
        for (int i = 0; i < kSide; ++i) add(sums.logits[i * 2 * kSide + row], weighted[i], weights);
      }
    }
  }

 private:
  GPU_INLINE int col(int n) const { return own_col_ + n / 2 * kPassCols + n % 2 * 8; }
  GPU_INLINE float2 read(const float* values, int n, float otherwise) const {
    return values != nullptr && col(n) < cols_ ? load<float2>(values + col(n))
                                               : float2{otherwise, otherwise};
  }
  GPU_INLINE float2 read_input(int token, int n) const {
    if (kNormed) return read(p_.source.x.data + token * cols_, n, 0);
    return unpack_halves(col(n) < cols_ ? load<uint32_t>(p_.x.row(token) + col(n)) : 0);
  }

  const Scoring& p_;
  const int cols_, own_col_;
  Words<4> weights_[kPasses][kSide];
  float2 norms_[2 * kPasses];
};

// The bits of warp_reduce() for each value, in fewer shuffles: lane l gets only the sum of value
// l * kCount / kWarp.
template <int kMask = kWarp / 2, int kCount>
GPU_INLINE float reduce_scatter(const float (&values)[kCount]) {
  if constexpr (kCount == 1) {
    return warp_reduce < kMask == 0 ? 1 : 2 * kMask > (values[0], Sum{});
  } else {
    const bool upper = (lane_id() & kMask) != 0;
    float kept[kCount / 2];
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const float low = values[i], high = values[i + kCount / 2];
      kept[i] = (upper ? high : low) + shuffle_xor(upper ? low : high, kMask);
    }
    return reduce_scatter<kMask / 2>(kept);
  }
}

// Adds the warp's sums of `values` to `totals`, or starts them.
template <int kCount>
GPU_INLINE void add_over_warp(const float (&values)[kCount], float (&totals)[kCount], bool starts) {
  const float sum = reduce_scatter(values);
  float& total = totals[lane_id() * kCount / kWarp];
  if (lane_id() * kCount % kWarp == 0) total = (starts ? 0 : total) + sum;
}

template <bool kNormed, int kSide>
GPU_INLINE void score(const Scoring& p, int first_row) {
  using Sums = RouterSums<kSide>;
  using OwnShare = Share<kNormed, kSide>;
  __shared__ Sums of_warp[kThreads / kWarp];
  const int cols = kNormed ? p.source.x.cols : p.x.stride;
  const int first_token = blockIdx.y * kSide;
#pragma unroll 1
  for (int chain = 0; chain < cols; chain += kChainPasses * kPassCols) {
    Sums sums = {};
#pragma unroll 1
    for (int pass = 0; pass < kChainPasses; pass += OwnShare::kPasses) {
      if (chain + pass * kPassCols >= cols) break;
      const OwnShare share(p, first_row, chain + pass * kPassCols);
      await_inputs();
      share.add_to(sums, first_token);
    }
    add_over_warp(sums.logits, of_warp[warp_id()].logits, chain == 0);
    add_over_warp(sums.squares, of_warp[warp_id()].squares, chain == 0);
  }
  const int i = threadIdx.x / Sums::kRows;
  const int token = first_token + i, row = first_row + threadIdx.x % Sums::kRows;
  const bool finishes = i < kSide && token < p.logits.rows && row < p.logits.cols;
  const float row_scale = !kNormed && finishes ? p.x.row_scales[token] : 1;
  sync_first_threads(kThreads);
  if (!finishes) return;
  float total = 0, squares = 0;
  for (const Sums& sums : of_warp) total += sums.logits[threadIdx.x], squares += sums.squares[i];
  p.logits.data[token * p.logits.cols + row] =
      total * (kNormed ? norm_gain(p.source.norm, squares, cols) : row_scale);
}

// The grid is (rows, tokens), after a block for each of those tokens that is normalised.
template <bool kNormed, int kSide>
__global__ void __launch_bounds__(RowShare::kMaxThreads) score_kernel(Scoring p) {
  start_next_kernel();
  const int norm_blocks = p.normed.rows > 0 ? kSide : 0;
  if (blockIdx.x >= norm_blocks) {
    if (threadIdx.x >= kThreads) return;
    const int first_row = 2 * kSide * (blockIdx.x - norm_blocks);
    // Only the first pass's weights are loaded before the input is ready.
    if constexpr (kSide > 1) {
      const uint8_t* strip = p.router.strip(first_row / kTileRows);
      for (int byte = (blockIdx.y * kThreads + threadIdx.x) * 32; byte < p.router.strip_bytes;
           byte += gridDim.y * kThreads * 32)
        prefetch(strip + byte);
    }
    return score<kNormed, kSide>(p, first_row);
  }
  const int token = blockIdx.y * kSide + blockIdx.x;
  const int threads = RowShare::threads_for(p.normed.stride);
  if (token >= p.normed.rows || threadIdx.x >= threads) return;
  const float row_scale =
      normalise_row(p.for_experts, token, true, p.normed.row(token), p.normed.stride, threads);
  if (threadIdx.x == 0) p.normed.row_scales[token] = row_scale;
}

template <int kSide>
void launch_scoring(Stream& stream, const Scoring& p) {
  const dim3 blocks(ceil_div(p.logits.cols, 2 * kSide) + (p.normed.rows > 0 ? kSide : 0),
                    ceil_div(p.logits.rows, kSide));
  stream.launch(p.source.x.data != nullptr ? score_kernel<true, kSide> : score_kernel<false, kSide>,
                {blocks, std::max(kThreads, RowShare::threads_for(p.normed.stride))}, p);
}

}  // namespace

void score_rows(Stream& stream, const Normed& source, const HalfRows& x, const Segment& router,
                Tensor logits, const Normed& for_experts) {
  const HalfRows normed =
      for_experts.x.data != nullptr ? HalfRows::of(for_experts.workspace) : HalfRows{};
  const bool wide = logits.rows > 1 && logits.rows * logits.cols / 2 > 3 * stream.multiprocessors;
  (wide ? launch_scoring<kWideSide>
        : launch_scoring<1>)(stream, {source, x, router, logits, for_experts, normed});
}

}  // namespace tessera::gpu
