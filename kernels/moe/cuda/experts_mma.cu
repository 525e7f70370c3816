// MoE for a few rows, in two kernels: every pair of a row and an expert is a GEMV.
//
// Work      Up: a block routes its row, and streams some strips of one pair's gate and up rows past
//           it. Down: a block has some strips of a row's result, and warps for each of its experts.
//           It starts only when Up has written the routes, so it can fill its rings before it
//           waits.
// Numerics  As in split_k.h, so that the grouped GEMMs give the same bits. Down has one split. A
//           row's experts are added in the order of its slots.
// Roofline  Bound by memory, and by the wait for the choice of experts, before which no weight can
//           be fetched.
#include <algorithm>

#include "kernels/gemm/cuda/gemv.cuh"
#include "kernels/moe/cuda/expert_kernels.h"
#include "kernels/moe/gpu/expert_choice.cuh"
#include "kernels/moe/gpu/expert_form.cuh"

namespace tessera::gpu {
namespace {

// Shared memory has the token, the sums and then the rings.
struct PairwiseUp {
  RingPlan rings[2];  // For Pairwise::gate_up, and for Pairwise::up if there is one.
  int parts;
  SplitK splits;
  Divisor split_count;
  int strips;     // Of each part, for a block,
  Divisor teams;  // which takes so many at a time, with a warp for each split.
  int sums_offset, rings_offset, ring_bytes;
};

// The grid is (strips, slot, row).
__global__ void __launch_bounds__(kGemvWarps* kWarp, 2)
    pairwise_up_kernel(const __grid_constant__ Pairwise p,
                       const __grid_constant__ PairwiseUp plan) {
  __shared__ int expert;
  const Routes& routes = p.routing.routes;
  const int row = blockIdx.z, slot = blockIdx.y, pair = row * routes.top_k + slot;
  const int warp = uniform_warp_id(), teams = plan.teams.value, splits = plan.splits.count;
  const int index = plan.split_count.divide(warp), split = warp - index * splits;
  const int part = index >= teams, team = index - part * teams;
  const Segment& segment = part == 0 ? p.gate_up : p.up;
  const int first_strip = blockIdx.x * plan.strips;
  const int strips = min(segment.strips() - first_strip, plan.strips);
  const int count = plan.teams.divide_up(strips - team);
  const StagedTokens tokens{dynamic_shared(), StagedTokens::padded(segment)};
  const RunSums sums{reinterpret_cast<float2*>(dynamic_shared() + plan.sums_offset), 1};
  WeightRing ring(plan.rings[part], dynamic_shared() + plan.rings_offset + warp * plan.ring_bytes);
  ring.init();
  Runs runs = Runs::of(plan.rings[part], segment, split, first_strip + team, teams, count);

  await_inputs();
  const bool chooses = warp == 0, routed = p.routing.logits == nullptr;
  Chooser chooser(p.routing, row);
  tokens.copy(0, p.x.row(row), p.x.stride, threadIdx.x, blockDim.x);
  commit_copies();
  const float row_scale = p.x.row_scales[row];
  int own = 0;
  if (chooses) {
    own = routed ? routes.experts[pair] : chooser.choose(slot + 1);
    if (lane_id() == slot) expert = own;
  }
  await_copies<0>();
  __syncthreads();
  if (expert == kMaxExperts) return;  // It is on another device.
  runs.start += static_cast<size_t>(expert * segment.strips()) * segment.strip_bytes;
  ring.start(runs);
  // With given routes the next kernel would take the places of the idle blocks, and keep out all
  // other work on the card.
  if (!routed) {
    if (blockIdx.x == 0 && slot + 1 == routes.top_k) {
      if (chooses) chooser.store(own), __threadfence();
      __syncthreads();
    }
    start_next_kernel();
  }
  multiply_runs(segment, ring, tokens, 0,
                {split * plan.splits.tiles, plan.splits.tiles_in(segment, split),
                 (part * plan.strips + team) * splits + split, teams * splits, count},
                sums);
  __syncthreads();

  // An item is a column of the result: a pair of rows, or one row of each part.
  const int each = plan.parts * kStripPairs, first = first_strip * each;
#pragma unroll 1
  for (int item = threadIdx.x; item < min(strips * each, p.hidden.gated.stride - first);
       item += blockDim.x) {
    const unsigned at = item >> (plan.parts - 1);
    const auto total = [&](int strip) {
      return sums.total(&sums.at((strip + at / kStripPairs) * splits, 0, at % kStripPairs),
                        plan.splits);
    };
    float2 both = total(0);
    if (plan.parts == 2) {
      const float2 ups = total(plan.strips);
      both = item % 2 == 0 ? float2{both.x, ups.x} : float2{both.y, ups.y};
    }
    store_hidden(p.hidden, p.form, {pair, expert, pair, first + item}, both, row_scale);
  }
}

// Shared memory has each slot's token, the sums and then the rings.
struct PairwiseDown {
  RingPlan ring;
  int all_strips, strips;  // For a row, and for a block,
  Divisor teams;           // which takes so many at a time, with a warp for each slot.
  Divisor slots;
  int sums_offset, rings_offset;
};

// The grid is (strips, row).
__global__ void __launch_bounds__(kGemvWarps* kWarp, 2)
    pairwise_down_kernel(const __grid_constant__ Pairwise p,
                         const __grid_constant__ PairwiseDown plan) {
  __shared__ float2 factors[kPairwiseSlots];  // A pair's weight and its row scale.
  __shared__ bool is_held[kPairwiseSlots];
  const Segment& segment = p.down;
  const Routes& routes = p.routing.routes;
  const HalfRows& hidden = p.hidden.gated;
  const int warp = uniform_warp_id(), team = plan.slots.divide(warp),
            slot = warp - team * routes.top_k;
  const int teams = plan.teams.value;
  const int pair = blockIdx.y * routes.top_k + slot;
  const int first_strip = blockIdx.x * plan.strips;
  const int strips = min(plan.all_strips - first_strip, plan.strips);
  const StagedTokens tokens{dynamic_shared(), StagedTokens::padded(segment)};
  const RunSums sums{reinterpret_cast<float2*>(dynamic_shared() + plan.sums_offset), 1};
  const auto result = [&](int item) {
    const int col = first_strip * kTileRows + 2 * item;
    const bool exists = item < strips * kStripPairs && col < segment.rows;
    return exists ? p.out.data + static_cast<size_t>(blockIdx.y) * p.out.stride + col : nullptr;
  };
  const auto addend = [&](int item) {
    const bool adds = p.out.mode == Output::Mode::kAdd && result(item) != nullptr;
    return adds ? load<float2>(result(item)) : float2{0, 0};
  };

  const int expert = __ldcg(routes.experts + pair);
  const float weight = __ldcg(routes.weights + pair);
  const int count = expert != kMaxExperts ? plan.teams.divide_up(strips - team) : 0;
  WeightRing ring(plan.ring, dynamic_shared() + plan.rings_offset + warp * plan.ring.bytes());
  ring.init();
  ring.start(Runs::of(plan.ring, segment, 0, expert * segment.strips() + first_strip + team, teams,
                      count));
  await_inputs();
  tokens.copy(slot, hidden.row(pair), hidden.stride, team * kWarp + lane_id(), teams * kWarp);
  commit_copies();
  float2 before = addend(threadIdx.x);
  factors[slot] = {weight, hidden.row_scales[pair]};
  is_held[slot] = expert != kMaxExperts;
  await_copies<0>();
  __syncthreads();
  start_next_kernel();
  multiply_runs(segment, ring, tokens, slot,
                {0, segment.col_tiles, warp, teams * routes.top_k, count}, sums);
  __syncthreads();

#pragma unroll 1
  for (int item = threadIdx.x; result(item) != nullptr; before = addend(item += blockDim.x)) {
    float2 sum{0, 0};
#pragma unroll 2
    for (int i = 0; i < routes.top_k; ++i) {
      const auto [weight, row_scale] = factors[i];
      const float2 own = sums.at(item / kStripPairs * routes.top_k + i, 0, item % kStripPairs);
      const float2 part = is_held[i] ? float2{own.x * row_scale, own.y * row_scale} : float2{0, 0};
      sum = {fmaf(weight, part.x, sum.x), fmaf(weight, part.y, sum.y)};
    }
    store(result(item), float2{before.x + sum.x, before.y + sum.y});
  }
}

// How blocks share the card: one on each multiprocessor for a lone row, and else two if they fit.
struct Occupancy {
  int shared_bytes, blocks;

  static Occupancy of(const Stream& stream, bool lone) {
    const int each = lone || stream.shared_bytes < 128 << 10 ? 1 : 2;
    return {stream.shared_bytes / each - kStaticBytes, each * stream.multiprocessors};
  }

  // Strips for each block, so that the blocks of `gemvs` GEMVs make one wave if they can.
  int strips_each(int strips, int gemvs) const {
    return ceil_div(strips, std::max(blocks / gemvs, 1));
  }
};

// The teams of `each` warps that take `strips` strips in the fewest rounds, and whose rings fit.
// plan(warps, bytes) says whether they do. There are none if not even one fits.
template <class Plan>
Divisor count_teams(const Stream& stream, const Occupancy& card, int strips, int each, Plan plan) {
  for (const int bytes : {card.shared_bytes, stream.shared_bytes - kStaticBytes}) {
    for (int most = std::max(kGemvWarps / each, 1); most > 0; --most) {
      const int teams = ceil_div(strips, ceil_div(strips, most));
      if (plan(teams * each, bytes)) return Divisor::of(teams);
    }
  }
  return {0};
}

PairwiseUp plan_up(const Stream& stream, const Occupancy& card, const Pairwise& p) {
  // In deeper rings, some warps' first slabs would wait behind all the slabs of others.
  constexpr int kRingsBytes = 60 << 10;
  const Routes& routes = p.routing.routes;
  PairwiseUp up{.parts = p.up.data != nullptr ? 2 : 1,
                .splits = {ceil_div(p.gate_up.col_tiles, p.split_tiles), p.split_tiles},
                .strips = card.strips_each(p.gate_up.strips(), routes.rows * routes.top_k),
                .sums_offset = StagedTokens::bytes(p.gate_up, 1)};
  up.split_count = Divisor::of(up.splits.count);
  up.rings_offset = up.sums_offset + RunSums::bytes(up.parts * up.strips * up.splits.count, 1);
  up.teams =
      count_teams(stream, card, up.strips, up.parts * up.splits.count, [&](int warps, int bytes) {
        for (int i = 0; i < up.parts; ++i) {
          const Segment& segment = i == 0 ? p.gate_up : p.up;
          up.rings[i] =
              RingPlan::of(stream, segment, up.splits, warps, kRingsBytes, bytes - up.rings_offset);
          if (up.rings[i].depth == 0) return false;
        }
        up.ring_bytes = std::max(up.rings[0].bytes(), up.rings[1].bytes());
        return true;
      });
  return up;
}

PairwiseDown plan_down(const Stream& stream, const Occupancy& card, const Pairwise& p) {
  const Routes& routes = p.routing.routes;
  PairwiseDown down{.all_strips = ceil_div(p.down.rows, kTileRows),
                    .slots = Divisor::of(routes.top_k),
                    .sums_offset = StagedTokens::bytes(p.down, routes.top_k)};
  down.strips = card.strips_each(down.all_strips, routes.rows);
  down.rings_offset = down.sums_offset + RunSums::bytes(down.strips * routes.top_k, 1);
  down.teams = count_teams(stream, card, down.strips, routes.top_k, [&](int warps, int bytes) {
    down.ring = RingPlan::of(stream, p.down, SplitK::whole(p.down), warps, card.shared_bytes,
                             bytes - down.rings_offset);
    return down.ring.depth > 0;
  });
  return down;
}

}  // namespace

int expert_split_tiles(const Stream& stream, const Segment& segment, int strips) {
  return SplitK::of(stream, segment, strips, SplitK::kMaxUnpaired).tiles;
}

bool moe_pairwise_mma(Stream& stream, const Pairwise& p) {
  const Routes& routes = p.routing.routes;
  const bool lone = routes.rows == 1;
  const int min_bytes = lone ? exclusive_bytes(stream) : 0;
  const Occupancy card = Occupancy::of(stream, lone);
  const PairwiseUp up = plan_up(stream, card, p);
  const PairwiseDown down = plan_down(stream, card, p);
  if (up.teams.value == 0 || down.teams.value == 0) return false;
  const int up_warps = up.parts * up.teams.value * up.splits.count;
  const int down_warps = down.teams.value * routes.top_k;
  stream.note("experts/pairwise-mma");
  stream.launch(pairwise_up_kernel,
                {dim3(ceil_div(p.gate_up.strips(), up.strips), routes.top_k, routes.rows),
                 up_warps * kWarp, std::max(up.rings_offset + up_warps * up.ring_bytes, min_bytes)},
                p, up);
  stream.launch(pairwise_down_kernel,
                {dim3(ceil_div(down.all_strips, down.strips), routes.rows), down_warps * kWarp,
                 std::max(down.rings_offset + down_warps * down.ring.bytes(), min_bytes)},
                p, down);
  return true;
}

}  // namespace tessera::gpu
