// GEMV: the GEMM for one token, which is most of a decode step at batch size 1.
//
// Work      One block on each multiprocessor stages the token, normalising it if asked, and streams
//           an equal share of the weights' bytes past it. The rings fill before the kernel waits
//           for its input.
//           The grid's y is the block of a diagonal matrix, so each keeps only its own columns.
// Numerics  Exact codes, f16 activations and scales, f32 sums, added in a fixed order.
// Roofline  Bound by memory if it is large. At 3 TB/s a Q4_K slab arrives every 180 cycles of a
//           multiprocessor, which takes about two thirds of them to multiply it.
#include <algorithm>

#include "kernels/device/cuda/kernels.h"
#include "kernels/gemm/cuda/block_shares.h"
#include "kernels/gemm/cuda/result_rows.cuh"
#include "kernels/gemm/cuda/slab_runs.cuh"
#include "kernels/gemm/gpu/epilogue.cuh"

namespace tessera::gpu {
namespace {

// With a small share of the weights, a block leaves half of the registers to the kernels around it.
// Without bulk copies, more warps are no faster anyway.
constexpr int kLargeShareBytes = 128 << 10;
constexpr int kSmallWarps = 16, kLargeWarps = 24;
constexpr int kMaxStrips = 128;  // In a block. The sums of more would crowd out the rings.

struct Part {
  Segment segment;
  RunPlan plan;
  int first_block;
  int strips;  // For each y of the grid.
};

// Shared memory has the token, the old results and then the team's part.
struct Problem {
  int first_blocks[kLaunchSegments - 1];  // Of the later parts.
  int results_offset, team_offset;
  bool starts_next_late;
  Part parts[kLaunchSegments];
  HalfRows x;
  Output out;
  Normed source;
};

__global__ void __launch_bounds__(kRunWarps* kWarp) gemv_kernel(const __grid_constant__ Problem p) {
  __shared__ TokenScale scale;
  const int block = blockIdx.x;
  const Part& part = p.parts[(block >= p.first_blocks[0]) + (block >= p.first_blocks[1])];
  const Segment& segment = part.segment;
  const int skipped = (block - part.first_block) * part.plan.strips;
  const int strips = min(part.strips - skipped, part.plan.strips);
  const int first_strip = blockIdx.y * part.strips + skipped;
  uint8_t* team = dynamic_shared() + p.team_offset;
  const int warp = uniform_warp_id();
  SlabRun run(part.plan, segment, segment.strip(first_strip), strips, team, warp);
  if (!p.starts_next_late) start_next_kernel();

  const StagedToken token(dynamic_shared());
  const bool normed = p.source.x.data != nullptr;
  if (normed) {
    token.normalise(p.source, 0, block == 0);
  } else {
    token.copy(p.x.values + (segment.first_tile + blockIdx.y * segment.col_tiles) * kTileCols,
               segment.col_tiles * kTileCols, threadIdx.x, blockDim.x);
  }
  start_next_kernel();
  const int first_row = first_strip * kTileRows;
  const ResultRows results(p.out.data + segment.first_row + first_row,
                           min(segment.rows - first_row, strips * kTileRows),
                           p.out.mode == Output::Mode::kAdd, dynamic_shared() + p.results_offset);
  if (!normed && threadIdx.x == 0) {
    scale.factor = 1;
    copy_word_async(&scale.row_scale, p.x.row_scales, true);
  }
  __syncthreads();
  if (normed && (warp + 1) * kWarp == blockDim.x) scale = token.scale(p.source);
  run.multiply(token);
  ResultRows::await();

#pragma unroll 1
  for (int pair = threadIdx.x; pair < strips * kStripPairs; pair += blockDim.x) {
    const auto [factor, row_scale] = scale;
    const float2 total = part.plan.total(team, pair);
    const float2 sum{total.x * factor, total.y * factor};
    if (p.out.mode == Output::Mode::kGated)
      store_gated(p.out, 0, first_strip * kStripPairs + pair, sum, row_scale);
    else
      results.finish(pair, {sum.x * row_scale, sum.y * row_scale});
  }
}

}  // namespace

bool try_gemv(Stream& stream, const Gemm& gemm) {
  if (gemm.x.rows > 1) return false;
  const int max_bytes = stream.shared_bytes - kStaticBytes;
  const BlockShares shares(stream, gemm, kMaxStrips);

  Problem p{.x = gemm.x, .out = gemm.out, .source = gemm.source};
  const bool large = shares.bytes() > kLargeShareBytes;
  // An MoE router may follow, which runs slower if it launches while attention is still running.
  p.starts_next_late = !large && gemm.out.mode == Output::Mode::kAdd;
  p.results_offset = StagedToken::bytes(gemm.segments.front().col_tiles * kTileCols);
  p.team_offset = p.results_offset + ResultRows::bytes(shares.max_strips());
  const int warps = large && stream.overlap ? kLargeWarps : kSmallWarps;
  int blocks = 0;
  int shared_bytes = exclusive_bytes(stream);
  for (size_t i = 0; i < kLaunchSegments; ++i) {
    if (i > 0) p.first_blocks[i - 1] = blocks;
    if (i >= gemm.segments.size()) continue;
    const Segment& segment = gemm.segments[i];
    const RunPlan plan =
        RunPlan::of(stream, segment, shares.strips(segment), warps, max_bytes - p.team_offset);
    if (plan.warps == 0) return false;
    p.parts[i] = {segment, plan, blocks, shares.all_strips(segment)};
    shared_bytes = std::max(shared_bytes, p.team_offset + plan.team_bytes());
    blocks += ceil_div(p.parts[i].strips, plan.strips);
  }
  stream.note("linear/stream");
  stream.launch(gemv_kernel,
                {dim3(blocks, gemm.segments.front().blocks), warps * kWarp, shared_bytes}, p);
  return true;
}

}  // namespace tessera::gpu
