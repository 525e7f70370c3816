// MoE for a few rows, in two kernels: every pair of a row and an expert is a GEMV.
//
// Work      Up: a block routes its row, normalises it and streams some strips of one pair's gate
//           and up rows past it. Down: a block has some strips of a row's result, and a team of
//           warps for each of its experts.
// Numerics  As in gemv.cu.
// Roofline  Bound by memory, and by the wait for the choice of experts, before which no weight can
//           be fetched.
#include <algorithm>

#include "kernels/gemm/cuda/result_rows.cuh"
#include "kernels/gemm/cuda/slab_runs.cuh"
#include "kernels/gemm/gpu/epilogue.cuh"
#include "kernels/moe/cuda/expert_kernels.h"
#include "kernels/moe/gpu/expert_choice.cuh"

namespace tessera::gpu {
namespace {

constexpr int kMaxSlots = 16;  // Experts of one row. With more, the portable kernels take over.

// The grid is (strips, slot, row). Shared memory has the token and then the team's part.
__global__ void __launch_bounds__(kRunWarps* kWarp)
    pairwise_up_kernel(const __grid_constant__ Pairwise p, const __grid_constant__ RunPlan plan) {
  __shared__ int expert;
  __shared__ TokenScale scale;
  const Segment& segment = p.gate_up;
  const Routes& routes = p.routing.routes;
  const int row = blockIdx.z, slot = blockIdx.y, pair = row * routes.top_k + slot;
  const int warp = uniform_warp_id();
  // The last warp is the likeliest to have no other work.
  const bool chooses = (warp + 1) * kWarp == blockDim.x;
  const bool routed = p.routing.logits == nullptr;

  // Given routes may lead to another device. The next kernel would then take the idle blocks'
  // places, and keep out all other work on the card.
  if (!routed) start_next_kernel();
  const StagedToken token(dynamic_shared());
  const bool normed = p.source.x.data != nullptr;
  if (normed)
    token.normalise(p.source, row, false);
  else
    token.copy(p.x.row(row), p.x.stride, threadIdx.x, blockDim.x);
  Chooser chooser(p.routing, row);
  int own = 0;
  if (chooses) {
    own = routed ? routes.experts[pair] : chooser.choose(slot + 1);
    if (lane_id() == slot) expert = own;
  }
  __syncthreads();

  const int first_strip = blockIdx.x * plan.strips;
  // An expert may be on another device.
  const int strips = expert == kMaxExperts ? 0 : min(segment.strips() - first_strip, plan.strips);
  uint8_t* team = dynamic_shared() + StagedToken::bytes(p.x.stride);
  SlabRun run(plan, segment, segment.strip(expert * segment.strips() + first_strip), strips, team,
              warp);
  if (chooses) {
    if (!routed && blockIdx.x + 1 == gridDim.x && slot + 1 == routes.top_k) chooser.store(own);
    scale = normed ? token.scale(p.source) : TokenScale{1, p.x.row_scales[row]};
  }
  run.multiply(token);
  start_next_kernel();
  __syncthreads();

#pragma unroll 1
  for (int at = threadIdx.x; at < strips * kStripPairs; at += blockDim.x) {
    const float2 total = plan.total(team, at);
    store_gated(p.hidden, pair, first_strip * kStripPairs + at,
                {total.x * scale.factor, total.y * scale.factor}, scale.row_scale);
  }
}

// The grid is (strips, row). Shared memory has the old results, then each slot's token and team.
__global__ void __launch_bounds__(kRunWarps* kWarp)
    pairwise_down_kernel(const __grid_constant__ Pairwise p, const __grid_constant__ RunPlan plan) {
  __shared__ float factors[kMaxSlots];
  __shared__ bool is_held[kMaxSlots];
  const Segment& segment = p.down;
  const Routes& routes = p.routing.routes;
  const HalfRows& hidden = p.hidden.gated;
  const int warp = uniform_warp_id();
  const int slot = warp / plan.warps, member = warp % plan.warps;
  const int pair = blockIdx.y * routes.top_k + slot;
  await_inputs();
  const int expert = routes.experts[pair];
  const bool held = expert != kMaxExperts;
  const int first_strip = blockIdx.x * plan.strips, first_row = first_strip * kTileRows;
  const int rows = min(segment.rows - first_row, plan.strips * kTileRows);
  const int strips = ceil_div(rows, kTileRows);
  const int token_bytes = StagedToken::bytes(hidden.stride);
  const auto team = [&](int index) {
    return dynamic_shared() + ResultRows::bytes(plan.strips) + token_bytes +
           index * (token_bytes + plan.team_bytes());
  };
  const float factor = routes.weights[pair] * hidden.row_scales[pair];
  const ResultRows results(p.out.data + static_cast<size_t>(blockIdx.y) * p.out.stride + first_row,
                           rows, p.out.mode == Output::Mode::kAdd, dynamic_shared());
  const StagedToken token(team(slot) - token_bytes);
  token.copy(hidden.row(pair), hidden.stride, member * kWarp + lane_id(), plan.warps * kWarp);
  SlabRun run(plan, segment, segment.strip(expert * segment.strips() + first_strip),
              held ? strips : 0, team(slot), member);
  factors[slot] = factor;
  is_held[slot] = held;
  __syncthreads();
  start_next_kernel();
  run.multiply(token);
  ResultRows::await();

  // Sixteen lanes have the slots of one pair of rows.
  const int own_slot = threadIdx.x % kMaxSlots;
#pragma unroll 1
  for (int at = threadIdx.x / kMaxSlots; at < strips * kStripPairs; at += blockDim.x / kMaxSlots) {
    const bool counts = own_slot < routes.top_k && is_held[own_slot];
    const float weight = counts ? factors[own_slot] : 0;
    const float2 total = counts ? plan.total(team(own_slot), at) : float2{0, 0};
    const float2 sum{warp_reduce<kMaxSlots>(weight * total.x, Sum{}),
                     warp_reduce<kMaxSlots>(weight * total.y, Sum{})};
    if (own_slot == 0) results.finish(at, sum);
  }
}

// Strips for each block, such that one row's blocks make one wave, and those of more rows are short
// enough to balance.
int block_strips(const Stream& stream, int strips, int gemvs, int rows) {
  constexpr int kMaxWaves = 6, kShortStrips = 32;
  const int blocks = stream.multiprocessors * std::min(rows, kMaxWaves);
  const int each = ceil_div(strips, std::max(blocks / (gemvs * rows), 1));
  return rows == 1 ? each : std::min(each, kShortStrips);
}

}  // namespace

void moe_pairwise_mma(Stream& stream, const Pairwise& p) {
  const Routes& routes = p.routing.routes;
  // A lone row's block has a multiprocessor to itself. Hopper can hold two of the others.
  const bool lone = routes.rows == 1;
  const int warps = lone ? kRunWarps : kRunWarps / 2;
  const int max_bytes = stream.shared_bytes - kStaticBytes;
  const int wanted_bytes =
      lone || !stream.overlap ? max_bytes : stream.shared_bytes / 2 - kStaticBytes;
  const int min_bytes = lone ? exclusive_bytes(stream) : 0;
  const auto plan = [&](const Segment& segment, int strips, int teams, int fixed_bytes) {
    const auto within = [&](int bytes) {
      return RunPlan::of(stream, segment, strips, warps / teams, (bytes - fixed_bytes) / teams);
    };
    const RunPlan wanted = within(wanted_bytes);
    return wanted.warps > 0 ? wanted : within(max_bytes);
  };

  const int token_bytes = StagedToken::bytes(p.x.stride);
  const RunPlan up =
      plan(p.gate_up, block_strips(stream, p.gate_up.strips(), routes.top_k, routes.rows), 1,
           token_bytes);
  const int strips = ceil_div(p.down.rows, kTileRows);
  const int each = block_strips(stream, strips, 1, routes.rows);
  const int fixed_bytes =
      ResultRows::bytes(each) + routes.top_k * StagedToken::bytes(p.hidden.gated.stride);
  const RunPlan down = plan(p.down, each, routes.top_k, fixed_bytes);
  if (routes.top_k > kMaxSlots || up.warps == 0 || down.warps == 0)
    return moe_pairwise_scalar(stream, p);

  stream.note("experts/pairwise-mma");
  stream.launch(pairwise_up_kernel,
                {dim3(ceil_div(p.gate_up.strips(), up.strips), routes.top_k, routes.rows),
                 warps * kWarp, std::max(token_bytes + up.team_bytes(), min_bytes)},
                p, up);
  stream.launch(
      pairwise_down_kernel,
      {dim3(ceil_div(strips, down.strips), routes.rows), routes.top_k * down.warps * kWarp,
       std::max(fixed_bytes + routes.top_k * down.team_bytes(), min_bytes)},
      p, down);
}

}  // namespace tessera::gpu
