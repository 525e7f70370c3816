// AMD's decode GEMM, on f16 dot products: one launch for all of a matrix's segments.
//
// Work      A block has a few strips, for 1, 4 or 8 tokens. Its warps take a strip's slabs in turn,
//           straight from global memory. It stages a lone token in LDS, and normalises it on the
//           way. The blocks of one strip run side by side, so later ones find it in the cache.
// Numerics  The matrix's width alone sets the number of warps, and so the order of every sum. WMMA
//           cannot reproduce that, so this kernel serves every batch.
// Roofline  Bound by memory for a few tokens. Beyond them, time grows with their number.
#include <algorithm>

#include "kernels/device/hip/kernels.h"
#include "kernels/gemm/gpu/epilogue.cuh"
#include "kernels/gemm/hip/half_dots.cuh"
#include "kernels/norm/gpu/norm.cuh"

namespace tessera::gpu {
namespace {

constexpr int kMaxWarps = RowShare::kMaxThreads / kWarp;
constexpr int kBlockSums = 8;  // A block's strips times its tokens, at most.
constexpr int kMaxStagedBytes = 48 << 10;

struct Problem {
  Segment segments[kLaunchSegments];
  int first_blocks[kLaunchSegments];
  int strips;  // For a block. They lie in one panel.
  HalfRows x;
  Output out;
  Normed source;  // If `x` is still to be computed.
};

// Returns the token's row scale.
GPU_INLINE float stage_token(const Problem& p, uint16_t* staged) {
  if (p.source.x.data == nullptr) {
    for (int col = 8 * threadIdx.x; col < p.x.stride; col += 8 * blockDim.x)
      store(staged + col, load_words(p.x.values + col));
    return p.x.row_scales[0];
  }
  const float row_scale =
      normalise_row(p.source, 0, blockIdx.y == 0, staged, p.x.stride, blockDim.x);
  if (blockIdx.y + threadIdx.x == 0) p.x.row_scales[0] = row_scale;  // For finish_gate_then_up().
  return row_scale;
}

// The grid is (tokens, strips).
template <int kTokens>
__global__ void __launch_bounds__(kMaxWarps* kWarp) dot_kernel(Problem p) {
  __shared__ WarpSums<kMaxWarps> warp_sums[kBlockSums];
  const int block = blockIdx.y, warps = blockDim.x / kWarp;
  const int part = (block >= p.first_blocks[1]) + (block >= p.first_blocks[2]);
  const Segment& segment = p.segments[part];
  const int first_strip = (block - p.first_blocks[part]) * p.strips;
  const int first_token = blockIdx.x * kTokens;
  const int first_col = segment.input_tile(first_strip / (kPanelRows / kTileRows)) * kTileCols;
  auto* staged = reinterpret_cast<uint16_t*>(dynamic_shared());
  float row_scale = 0;
  if constexpr (kTokens == 1) {
    row_scale = stage_token(p, staged);
    __syncthreads();
  }

  const HalfDots dots(segment);
#pragma unroll 1
  for (int strip = 0; strip < p.strips; ++strip) {
    StripSums<HalfDots, kTokens> own{dots};
#pragma unroll
    for (int i = 0; i < kTokens; ++i)
      own.tokens[i] =
          (kTokens == 1 ? staged : p.x.row(min(first_token + i, p.x.rows - 1))) + first_col;
    with_tile(segment.layout, [&](auto tag) GPU_INLINE_LAMBDA {
      using Tile = typename decltype(tag)::Type;
#pragma unroll 1
      for (int slab = uniform_warp_id(); slab * Tile::kSlabTiles < segment.col_tiles; slab += warps)
        own.template add_slab<Tile>(segment.strip(first_strip + strip), slab);
    });
#pragma unroll
    for (int i = 0; i < kTokens; ++i) warp_sums[strip * kTokens + i].put(own.total(i));
  }
  __syncthreads();

  for (int item = threadIdx.x; item < p.strips * kTokens * kRowPairs; item += blockDim.x) {
    const int index = item / kRowPairs, pair = item % kRowPairs;
    const Place at{first_token + index % kTokens,
                   (first_strip + index / kTokens) * kTileRows + 2 * pair};
    const float2 sums[] = {warp_sums[index].total(0, warps, pair)};
    const float row_scales[] = {kTokens == 1 ? row_scale
                                             : p.x.row_scales[min(at.token, p.x.rows - 1)]};
    emit_scaled(p.x.rows, segment, p.out, sums, row_scales, at, [](int) { return Place{0, 0}; });
  }
}

}  // namespace

void gemm_rdna_dot(Stream& stream, const Gemm& gemm) {
  stream.note("gemm/dot");
  const HalfRows& x = gemm.x;
  const int tokens = x.rows == 1 && 2 * x.stride <= kMaxStagedBytes ? 1 : x.rows <= 4 ? 4 : 8;
  Problem p{.strips = kBlockSums / tokens, .x = x, .out = gemm.out};
  // Every block repeats the norm, which is too costly for more than one token.
  if (tokens == 1)
    p.source = gemm.source;
  else
    normalise_source(stream, gemm);
  while (p.strips > 1 && gemm.strips() < 8 * p.strips * stream.multiprocessors) p.strips /= 2;
  std::ranges::fill(p.first_blocks, INT32_MAX);
  int blocks = 0;
  for (size_t i = 0; i < gemm.segments.size(); ++i) {
    p.segments[i] = gemm.segments[i];
    p.first_blocks[i] = blocks;
    blocks += gemm.segments[i].strips() / p.strips;
  }
  // With the norm's own number of threads, it has the same bits here as in its own kernel.
  const int threads = RowShare::threads_for(gemm.segments.front().col_tiles * kTileCols);
  stream.launch(tokens == 1   ? dot_kernel<1>
                : tokens == 4 ? dot_kernel<4>
                              : dot_kernel<8>,
                {dim3(ceil_div(x.rows, tokens), blocks), threads, tokens == 1 ? 2 * x.stride : 0},
                p);
}

}  // namespace tessera::gpu
