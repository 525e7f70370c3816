// The portable MoE for decode, in two kernels: every pair is a GEMV. AMD's sets use it too:
// they are bound by memory.
//
// Work      Up: a block routes its row and takes a few strips of one pair's gate and
//           up rows. Down: a block takes one strip of the result, over all of its row's experts.
//           In both, warps take slabs straight from global memory.
// Numerics  f16 activations, f32 sums, added in a fixed order. The warps divide the columns as is
//           best for one row, whatever the batch.
// Roofline  Bound by memory, and by the wait for the choice of experts, before which no weight can
//           be fetched.
#include "kernels/gemm/gpu/epilogue.cuh"
#include "kernels/gemm/gpu/gemm_strip.cuh"
#include "kernels/moe/gpu/expert_choice.cuh"
#include "kernels/quant/gpu/tiles.cuh"

namespace tessera::gpu {
namespace {

constexpr int kUpWarps = kPanelRows / kTileRows;
constexpr int kUpBlocks = 3;    // On one multiprocessor.
constexpr int kDownWarps = 24;  // On one multiprocessor, in one block or two.
constexpr int kRowPairs = kTileRows / 2;

// HIP reads the second bound as waves on each SIMD.
#ifdef TESSERA_HIP
#define PAIRWISE_BOUNDS(warps, blocks) __launch_bounds__((warps) * kWarp)
#else
#define PAIRWISE_BOUNDS(warps, blocks) __launch_bounds__((warps) * kWarp, blocks)
#endif

// The sums of each warp's strip.
template <int kWarps>
class WarpSums {
 public:
  GPU_INLINE void put(const float (&sums)[2]) {
    const float even = warp_reduce<4>(sums[0], Sum{});
    const float odd = warp_reduce<4>(sums[1], Sum{});
    if (lane_id() % 4 < 2)
      at_[warp_id()][lane_id() / 4][lane_id() % 4] = lane_id() % 4 ? odd : even;
  }

  GPU_INLINE float2 total(int first_warp, int warps, int row_pair) const {
    float2 sum{0, 0};
    for (int warp = first_warp; warp < first_warp + warps; ++warp)
      sum = {sum.x + at_[warp][row_pair][0], sum.y + at_[warp][row_pair][1]};
    return sum;
  }

 private:
  float at_[kWarps][kRowPairs][2];
};

// Adds a lane's share of one slab to the sums of its two rows.
template <class Tile>
GPU_INLINE void add_slab(const Segment& segment, const uint8_t* strip, int slab,
                         const uint16_t* token, float (&sums)[2]) {
  constexpr int kTiles = Tile::kSlabTiles;
  const int first = slab * kTiles;
  Tile tiles[kTiles];
#pragma unroll
  for (int i = 0; i < kTiles; ++i)
    tiles[i].read(segment, strip, min(first + i, segment.col_tiles - 1), lane_id());
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    if (first + i >= segment.col_tiles) break;
    const float2 part = float_dot(tiles[i], segment, token + (first + i) * kTileCols);
    sums[0] += part.x;
    sums[1] += part.y;
  }
}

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

  float sums[2] = {};
  with_tile(segment.layout, [&](auto tag) GPU_INLINE_LAMBDA {
    using Tile = typename decltype(tag)::Type;
#pragma unroll 1
    for (int slab = split; slab * Tile::kSlabTiles < segment.col_tiles; slab += splits)
      add_slab<Tile>(segment, strip, slab, token, sums);
  });

  warp_sums.put(sums);
  __syncthreads();
  const int own_strip = threadIdx.x / kRowPairs;
  if (own_strip * splits >= kUpWarps) return;
  const int pair = row * gridDim.y + blockIdx.y;
  store_gated(p.hidden, pair, first_strip * kRowPairs + threadIdx.x,
              warp_sums.total(own_strip * splits, splits, threadIdx.x % kRowPairs), row_scale);
}

// The grid is (strip, row).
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

  float totals[2] = {};
  with_tile(segment.layout, [&](auto tag) GPU_INLINE_LAMBDA {
    using Tile = typename decltype(tag)::Type;
    const unsigned slabs = ceil_div(segment.col_tiles, Tile::kSlabTiles);
#pragma unroll 1
    for (unsigned item = warp_id(); item < routes.top_k * slabs; item += warps) {
      const int pair = first_pair + item / slabs;
      if (routes.experts[pair] == kMaxExperts) continue;
      const float factor = routes.weights[pair] * hidden.row_scales[pair];
      const uint8_t* strip = segment.strip(routes.experts[pair] * segment.strips() + blockIdx.x);
      float sums[2] = {};
      add_slab<Tile>(segment, strip, item % slabs, hidden.row(pair), sums);
      totals[0] = fmaf(factor, sums[0], totals[0]);
      totals[1] = fmaf(factor, sums[1], totals[1]);
    }
  });

  warp_sums.put(totals);
  __syncthreads();
  if (!finishes) return;
  const float2 sum = warp_sums.total(0, warps, threadIdx.x);
  store(target, float2{before.x + sum.x, before.y + sum.y});
}

}  // namespace

bool moe_pairwise_scalar(Stream& stream, const Pairwise& p) {
  stream.note("experts/pairwise-scalar");
  const Routes& routes = p.routing.routes;
  const int panels = p.gate_up.panels();
  int splits = kUpWarps;
  while (splits > 1 && splits * panels * routes.top_k > kUpBlocks * stream.multiprocessors)
    splits /= 2;
  stream.launch(
      pairwise_up_kernel,
      {dim3(splits * panels, routes.top_k, routes.rows), kUpWarps * kWarp, 2 * p.x.stride}, p,
      splits);
  const int strips = ceil_div(p.down.rows, kTileRows);
  const int warps = strips <= stream.multiprocessors ? kDownWarps : kDownWarps / 2;
  stream.launch(pairwise_down_kernel, {dim3(strips, routes.rows), warps * kWarp}, p);
  return true;
}

}  // namespace tessera::gpu
