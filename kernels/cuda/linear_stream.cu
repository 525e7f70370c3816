// The product for one token, which is most of a lone decode step.
//
// Work      One block on each multiprocessor stages the token, normalising it if asked, and streams
//           an equal share of the weights' bytes past it. The rings fill before the kernel waits
//           for its input.
//           The grid's y is the block of a diagonal matrix, so each keeps only its own columns.
// Numerics  Exact codes, f16 activations and scales, f32 sums, added in a fixed order.
// Roofline  Bound by memory if it is large. At 3 TB/s a Q4_K slab arrives every 180 cycles of a
//           multiprocessor, which takes about two thirds of them to multiply it.
#include <algorithm>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/result_rows.cuh"
#include "kernels/cuda/slab_runs.cuh"
#include "kernels/gpu/epilogue.cuh"

namespace tessera::gpu {
namespace {

// With a small share of the weights, a block leaves half of the registers to the kernels around it.
constexpr int kLargeShareBytes = 128 << 10;
constexpr int kSmallWarps = 16, kLargeWarps = 24;
constexpr int kMostStrips = 128;  // In a block. The sums of more would crowd out the rings.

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

__global__ void __launch_bounds__(kRunWarps* kWarp)
    stream_kernel(const __grid_constant__ Problem p) {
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
    copy_word_async(&scale.unit, p.x.units, true);
  }
  __syncthreads();
  if (normed && (warp + 1) * kWarp == blockDim.x) scale = token.scale(p.source);
  run.multiply(token);
  ResultRows::await();

#pragma unroll 1
  for (int pair = threadIdx.x; pair < strips * kStripPairs; pair += blockDim.x) {
    const auto [factor, unit] = scale;
    const float2 total = part.plan.total(team, pair);
    const float2 sum{total.x * factor, total.y * factor};
    if (p.out.mode == Output::Mode::kGated)
      store_gated(p.out, 0, first_strip * kStripPairs + pair, sum, unit);
    else
      results.finish(pair, {sum.x * unit, sum.y * unit});
  }
}

// A gated product also writes the zeros that pad its result.
int strips_of(const Segment& segment, const Output& out) {
  const bool padded = out.mode == Output::Mode::kGated;
  return (padded ? segment.strips() : ceil_div(segment.rows, kTileRows)) / segment.blocks;
}

int strips_within(int bytes, const Segment& segment) {
  return std::max(bytes / segment.strip_bytes, 1);
}

// The fewest bytes of weights for each block that leave no more than `most_blocks`.
int bytes_for_blocks(const Product& product, int most_blocks) {
  const auto too_few = [&](int bytes) {
    int blocks = 0;
    for (const Segment& segment : product.segments)
      blocks +=
          segment.blocks * ceil_div(strips_of(segment, product.out), strips_within(bytes, segment));
    return blocks > most_blocks;
  };
  int enough = 0;
  for (int step = 1 << 26; step > 0; step /= 2)
    if (too_few(enough + step - 1)) enough += step;
  return enough;
}

int block_strips(const Segment& segment, const Output& out, int bytes) {
  return std::min(strips_within(bytes, segment), strips_of(segment, out));
}

int most_block_strips(const Product& product, int bytes) {
  int most = 0;
  for (const Segment& segment : product.segments)
    most = std::max(most, block_strips(segment, product.out, bytes));
  return most;
}

// Blocks cover the card once or, if they would then be too long, a whole number of times.
int block_bytes(const Queue& queue, const Product& product) {
  for (int waves = 1;; ++waves) {
    const int bytes = bytes_for_blocks(product, waves * queue.multiprocessors);
    if (most_block_strips(product, bytes) <= kMostStrips) return bytes;
  }
}

}  // namespace

bool try_linear_stream(Queue& queue, const Product& product) {
  if (product.x.rows > 1) return false;
  const int most_bytes = queue.shared_bytes - kStaticBytes;
  const int budget = block_bytes(queue, product);

  Problem p{.x = product.x, .out = product.out, .source = product.source};
  const bool large = budget > kLargeShareBytes;
  // A router may follow, which runs slower if it starts while attention still does.
  p.starts_next_late = !large && product.out.mode == Output::Mode::kAdd;
  p.results_offset = StagedToken::bytes(product.segments.front().col_tiles * kTileCols);
  p.team_offset = p.results_offset + ResultRows::bytes(most_block_strips(product, budget));
  const int warps = large ? kLargeWarps : kSmallWarps;
  int blocks = 0;
  int shared_bytes = exclusive_bytes(queue);
  for (size_t i = 0; i < kLaunchSegments; ++i) {
    if (i > 0) p.first_blocks[i - 1] = blocks;
    if (i >= product.segments.size()) continue;
    const Segment& segment = product.segments[i];
    const RunPlan plan = RunPlan::of(queue, segment, block_strips(segment, product.out, budget),
                                     warps, most_bytes - p.team_offset);
    if (plan.warps == 0) return false;
    p.parts[i] = {segment, plan, blocks, strips_of(segment, product.out)};
    shared_bytes = std::max(shared_bytes, p.team_offset + plan.team_bytes());
    blocks += ceil_div(p.parts[i].strips, plan.strips);
  }
  queue.note("linear/stream");
  queue.launch(stream_kernel,
               {dim3(blocks, product.segments.front().blocks), warps * kWarp, shared_bytes}, p);
  return true;
}

}  // namespace tessera::gpu
