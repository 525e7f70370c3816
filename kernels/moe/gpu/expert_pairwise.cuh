// MoE for decode without matrix units, in two kernels: every pair is a GEMV. strip_dots.cuh has
// `Dots`.
//
// Work      Up: a block routes its row and takes a few strips of one pair's gate and
//           up rows. Down: a block takes one strip of the result, over all of its row's experts.
//           In both, warps take slabs straight from global memory.
// Numerics  f16 activations, f32 sums, added in a fixed order. The warps divide the columns as is
//           best for one row, whatever the batch.
// Roofline  Bound by memory, and by the wait for the choice of experts, before which no weight can
//           be fetched.
#pragma once

#include "kernels/gemm/gpu/strip_dots.cuh"
#include "kernels/moe/gpu/expert_choice.cuh"
#include "kernels/moe/gpu/expert_form.cuh"
#include "kernels/quant/gpu/tiles.cuh"

namespace tessera::gpu {

inline constexpr int kUpWarps = kPanelRows / kTileRows;
inline constexpr int kUpBlocks = 3;    // On one multiprocessor.
inline constexpr int kDownWarps = 24;  // On one multiprocessor, in one block or two.

// HIP reads the second bound as waves on each SIMD.
#ifdef TESSERA_HIP
#define PAIRWISE_BOUNDS(warps, blocks) __launch_bounds__((warps) * kWarp)
#else
#define PAIRWISE_BOUNDS(warps, blocks) __launch_bounds__((warps) * kWarp, blocks)
#endif

GPU_INLINE int expert_of_block(const Routing& routing, int row, int slot) {
  __shared__ int expert;
  if (routing.logits == nullptr) return routing.routes.experts[row * routing.routes.top_k + slot];
  if (warp_id() == 0) {
    Chooser chooser(routing, row);
    const int own = chooser.choose(slot + 1);
    if (lane_id() == slot) expert = own;
    if (blockIdx.x == 0 && slot + 1 == routing.routes.top_k) chooser.store(own);
  }
  __syncthreads();
  return expert;
}

// The grid is (strips, slot, row). `splits` warps share a strip.
template <class Dots>
__global__ void PAIRWISE_BOUNDS(kUpWarps, kUpBlocks) pairwise_up_kernel(Pairwise p, int splits) {
  __shared__ WarpSums<kUpWarps> warp_sums;
  const Segment& segment = p.gate_up;
  const int row = blockIdx.z;
  const int first_strip = blockIdx.x * (kUpWarps / splits);
  const int split = warp_id() % splits;
  begin_kernel();
  auto* token = reinterpret_cast<uint16_t*>(dynamic_shared());
  for (int col = 8 * threadIdx.x; col < p.x.stride; col += 8 * blockDim.x)
    copy_async(token + col, p.x.row(row) + col);
  commit_copies();
  const float row_scale = p.x.row_scales[row];
  const int expert = expert_of_block(p.routing, row, blockIdx.y);
  await_copies<0>();
  if (expert == kMaxExperts) return;  // It is on another device.
  const uint8_t* strip =
      segment.strip(expert * segment.strips() + first_strip + warp_id() / splits);
  __syncthreads();

  const Dots dots(segment);
  StripSums<Dots, 1> own{dots, {token}};
  with_tile(segment.layout, [&](auto tag) GPU_INLINE_LAMBDA {
    using Tile = typename decltype(tag)::Type;
#pragma unroll 1
    for (int slab = split; slab * Tile::kSlabTiles < segment.col_tiles; slab += splits)
      own.template add_slab<Tile>(strip, slab);
  });

  warp_sums.put(own.total(0));
  __syncthreads();
  const int own_strip = threadIdx.x / kRowPairs;
  if (own_strip * splits >= kUpWarps) return;
  const int pair = row * gridDim.y + blockIdx.y;
  const int col = first_strip * kRowPairs + threadIdx.x;
  store_hidden(p.hidden, p.form, {pair, expert, pair, col},
               warp_sums.total(own_strip * splits, splits, threadIdx.x % kRowPairs), row_scale);
}

// The grid is (strip, row).
template <class Dots>
__global__ void PAIRWISE_BOUNDS(kDownWarps, 1) pairwise_down_kernel(Pairwise p) {
  __shared__ WarpSums<kDownWarps> warp_sums;
  const Segment& segment = p.down;
  const Routes& routes = p.routing.routes;
  const HalfRows& hidden = p.hidden.gated;
  const int warps = blockDim.x / kWarp;
  const int first_pair = blockIdx.y * routes.top_k;
  begin_kernel();
  const int out_row = blockIdx.x * kTileRows + 2 * threadIdx.x;
  const bool finishes = threadIdx.x < kRowPairs && out_row < segment.rows;
  float* target = p.out.data + static_cast<size_t>(blockIdx.y) * p.out.stride + out_row;
  const float2 before =
      finishes && p.out.mode == Output::Mode::kAdd ? load<float2>(target) : float2{0, 0};

  const Dots dots(segment);
  StripSums<Dots, 1> all{dots};
  with_tile(segment.layout, [&](auto tag) GPU_INLINE_LAMBDA {
    using Tile = typename decltype(tag)::Type;
    const unsigned slabs = ceil_div(segment.col_tiles, Tile::kSlabTiles);
#pragma unroll 1
    for (unsigned item = warp_id(); item < routes.top_k * slabs; item += warps) {
      const int pair = first_pair + item / slabs;
      if (routes.experts[pair] == kMaxExperts) continue;
      const float factor = routes.weights[pair] * hidden.row_scales[pair];
      const uint8_t* strip = segment.strip(routes.experts[pair] * segment.strips() + blockIdx.x);
      StripSums<Dots, 1> own{dots, {hidden.row(pair)}};
      own.template add_slab<Tile>(strip, item % slabs);
      all.sums[0] = {fmaf(factor, own.sums[0].x, all.sums[0].x),
                     fmaf(factor, own.sums[0].y, all.sums[0].y)};
    }
  });

  warp_sums.put(all.total(0));
  __syncthreads();
  if (!finishes) return;
  const float2 sum = warp_sums.total(0, warps, threadIdx.x);
  store(target, float2{before.x + sum.x, before.y + sum.y});
}

template <class Dots>
bool launch_pairwise(Stream& stream, const Pairwise& p) {
  const Routes& routes = p.routing.routes;
  const int panels = p.gate_up.panels();
  int splits = kUpWarps;
  while (splits > 1 && splits * panels * routes.top_k > kUpBlocks * stream.multiprocessors)
    splits /= 2;
  stream.launch(
      pairwise_up_kernel<Dots>,
      {dim3(splits * panels, routes.top_k, routes.rows), kUpWarps * kWarp, 2 * p.x.stride}, p,
      splits);
  const int strips = ceil_div(p.down.rows, kTileRows);
  const int warps = strips <= stream.multiprocessors ? kDownWarps : kDownWarps / 2;
  stream.launch(pairwise_down_kernel<Dots>, {dim3(strips, routes.rows), warps * kWarp}, p);
  return true;
}

}  // namespace tessera::gpu
