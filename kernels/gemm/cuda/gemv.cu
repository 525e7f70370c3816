// GEMV: the decode GEMM for up to eight tokens, which stay in shared memory.
//
// Work      One block on each multiprocessor has an equal share of the strips, whole. It stages the
//           tokens, and normalises a lone one on the way. Its first warps then prepare to finish
//           the results. Each other warp streams one split of some strips, from before the kernel
//           has its input.
//           The grid's y is the block of a diagonal matrix, so each keeps only its own columns.
// Numerics  As in split_k.h.
// Roofline  Bound by memory if it is large. At 3 TB/s a Q4_K slab arrives every 200 cycles of a
//           multiprocessor, which takes about half of them to multiply it.
#include <algorithm>

#include "kernels/gemm/cuda/block_shares.h"
#include "kernels/gemm/cuda/gemv.cuh"
#include "kernels/gemm/gpu/epilogue.cuh"
#include "kernels/norm/gpu/norm.cuh"

namespace tessera::gpu {
namespace {

constexpr int kMaxWarps = 24;  // That stream weights.
constexpr int kHelpers = 2;    // The warps that do not.
constexpr int kEarlySlabs = 2;

struct Part {
  Segment segment;
  RingPlan ring;
  int first_block;
  int all_strips;  // For each y of the grid.
  int strips;      // For a block,
  Divisor teams;   // which takes so many at a time, with a warp for each split.
};

// Shared memory has the tokens, the sums and then the rings.
struct Problem {
  int first_blocks[kLaunchSegments - 1];  // Of the later parts.
  int norm_threads;                       // 0 if the tokens are ready.
  bool in_bulk;                           // Whether bulk copies stage them.
  int sums_offset, rings_offset;
  SplitK splits;
  Divisor split_count, token_count;
  Part parts[kLaunchSegments];
  HalfRows x;
  Output out;
  Normed source;
  NextRuns next;
};

class Block {
 public:
  GPU_INLINE explicit Block(const Problem& p)
      : p_(p),
        part_(p.parts[(blockIdx.x >= p.first_blocks[0]) + (blockIdx.x >= p.first_blocks[1])]),
        segment_(part_.segment),
        tokens_{dynamic_shared(), StagedTokens::padded(segment_)},
        sums_{reinterpret_cast<float2*>(dynamic_shared() + p.sums_offset), p.x.rows} {
    const int skipped = (blockIdx.x - part_.first_block) * part_.strips;
    strips_ = min(part_.all_strips - skipped, part_.strips);
    first_strip_ = blockIdx.y * part_.all_strips + skipped;
  }

  GPU_INLINE void run() const {
    __shared__ float row_scales[kGemvTokens];
    // After a plain GEMV may come an MoE's router, which is slower if it starts during attention.
    if (p_.norm_threads > 0) start_next_kernel();
    const int warp = uniform_warp_id() - kHelpers, splits = p_.splits.count,
              teams = part_.teams.value;
    const int team = p_.split_count.divide(warp), split = warp - team * splits;
    const bool streams = warp >= 0 && team < min(teams, strips_);
    const int count = part_.teams.divide_up(strips_ - team);
    WeightRing ring(part_.ring, dynamic_shared() + p_.rings_offset + warp * part_.ring.bytes());
    if (streams) {
      ring.init();
      // Every load waits behind those that the card has in flight, the tokens' too.
      ring.start(Runs::of(part_.ring, segment_, split, first_strip_ + team, teams, count),
                 kEarlySlabs);
    }
    p_.norm_threads > 0 ? normalise(row_scales) : copy(row_scales);
    start_next_kernel();
    if (streams) {
      ring.fill(kEarlySlabs);
      multiply_runs(segment_, ring, tokens_, 0,
                    {split * p_.splits.tiles, p_.splits.tiles_in(segment_, split), warp,
                     teams * splits, count},
                    sums_);
      p_.next.prefetch(warp);
    }
    // Little is left to do after the barrier, where every instruction delays the next kernel.
    const int items = p_.x.rows * strips_ * kStripPairs;
    int item = threadIdx.x;
    Result result;
#pragma unroll 1
    for (int pass = 0; pass == 0 || item < items; ++pass, item += blockDim.x) {
      if (item < items) result = result_of(item);
      if (pass == 0) __syncthreads();
      if (item < items) finish(result, row_scales);
    }
  }

 private:
  // These two wait for the previous kernel, and stage the tokens.

  GPU_INLINE void normalise(float* row_scales) const {
    if (threadIdx.x < p_.norm_threads)
      row_scales[0] =
          normalise_row(p_.source, 0, blockIdx.x == 0, reinterpret_cast<uint16_t*>(tokens_.row(0)),
                        tokens_.cols, p_.norm_threads);
    // For finish_gate_then_up().
    if (blockIdx.x == 0 && threadIdx.x == 0) p_.x.row_scales[0] = row_scales[0];
    __syncthreads();
    await_inputs();
  }

  GPU_INLINE void copy(float* row_scales) const {
    __shared__ Barrier staged;
    const bool in_bulk = kHasBulkCopies && p_.in_bulk;
    const int cols = segment_.col_tiles * kTileCols;
    const uint16_t* from = p_.x.values + segment_.first_tile * kTileCols + blockIdx.y * cols;
    if (threadIdx.x == 0) staged.init(in_bulk ? 1 : blockDim.x);
    if (kHasBulkCopies && threadIdx.x == 0) publish_shared();
    __syncthreads();
    await_inputs();
    if (!in_bulk) {
#pragma unroll 1
      for (int token = 0; token < p_.x.rows; ++token)
        tokens_.copy(token, from + token * p_.x.stride, cols, threadIdx.x, blockDim.x);
      staged.arrive_after_copies();
    } else if (threadIdx.x < kWarp) {
      if (lane_id() == 0) staged.arrive_expecting(2 * cols * p_.x.rows);
      __syncwarp();
      if (lane_id() < p_.x.rows)
        copy_bulk(tokens_.row(lane_id()), from + lane_id() * p_.x.stride, 2 * cols, staged);
    }
    if (threadIdx.x < p_.x.rows) row_scales[threadIdx.x] = p_.x.row_scales[threadIdx.x];
    staged.wait(0);
  }

  // A token's pair of rows.
  struct Result {
    Place at;
    const float2* sums;
    float* target;
    float2 before;
  };

  GPU_INLINE Result result_of(unsigned item) const {
    const int strip = p_.token_count.divide(item / kStripPairs), pair = item % kStripPairs;
    const Place at{static_cast<int>(item / kStripPairs) - strip * p_.x.rows,
                   (first_strip_ + strip) * kTileRows + 2 * pair};
    float* target = p_.out.data + at.token * p_.out.stride + segment_.first_row + at.row;
    const auto before = [&](int side) {
      return p_.out.mode == Output::Mode::kAdd && at.row + side < segment_.rows ? target[side] : 0;
    };
    return {at, &sums_.at(strip * p_.splits.count, at.token, pair), target, {before(0), before(1)}};
  }

  GPU_INLINE void finish(const Result& result, const float* row_scales) const {
    const auto [token, row] = result.at;
    const float2 sum = sums_.total(result.sums, p_.splits);
    const float row_scale = row_scales[token];
    if (p_.out.mode == Output::Mode::kGated)
      return store_gated(p_.out, token, row / 2, sum, row_scale);
    if (row < segment_.rows) result.target[0] = fmaf(sum.x, row_scale, result.before.x);
    if (row + 1 < segment_.rows) result.target[1] = fmaf(sum.y, row_scale, result.before.y);
  }

  const Problem& p_;
  const Part& part_;
  const Segment& segment_;
  const StagedTokens tokens_;
  const RunSums sums_;
  int first_strip_, strips_;
};

// The bound allows 64 registers, which leaves some for the next kernel to start early.
__global__ void __launch_bounds__(32 * kWarp) gemv_kernel(const __grid_constant__ Problem p) {
  Block(p).run();
}

// As many teams as fit, or fewer if they take no more rounds. False if none fits.
bool plan_teams(const Stream& stream, const Problem& p, Part& part) {
  constexpr int kRingsBytes = 112 << 10;
  const int max_bytes = stream.shared_bytes - kStaticBytes - p.rings_offset;
  for (int most = kMaxWarps / p.splits.count; most > 0; --most) {
    part.teams = Divisor::of(ceil_div(part.strips, ceil_div(part.strips, most)));
    const int warps = part.teams.value * p.splits.count;
    part.ring = RingPlan::of(stream, part.segment, p.splits, warps, kRingsBytes, max_bytes);
    if (part.ring.depth > 0) return true;
  }
  return false;
}

// Divides the work among blocks. There are none if it does not fit in shared memory.
Grid plan(const Stream& stream, const Gemm& gemm, Problem& p) {
  const BlockShares shares(stream, gemm);
  for (const Segment& segment : gemm.segments)
    p.rings_offset = std::max(
        p.rings_offset,
        p.sums_offset + RunSums::bytes(shares.strips(segment) * p.splits.count, gemm.x.rows));
  Grid grid{dim3(0, gemm.segments.front().blocks), p.norm_threads};
  std::ranges::fill(p.first_blocks, INT32_MAX);
  for (size_t i = 0; i < gemm.segments.size(); ++i) {
    const int blocks = grid.blocks.x;
    if (i > 0) p.first_blocks[i - 1] = blocks;
    const Segment& segment = gemm.segments[i];
    Part& part = p.parts[i];
    part = {segment, {}, blocks, strips_to_compute(gemm, segment), shares.strips(segment)};
    if (!plan_teams(stream, p, part)) return {dim3(0)};
    const int warps = part.teams.value * p.splits.count;
    grid.blocks.x += shares.ranges(segment);
    grid.threads = std::max(grid.threads, (kHelpers + warps) * kWarp);
    grid.shared_bytes = std::max(grid.shared_bytes, p.rings_offset + warps * part.ring.bytes());
  }
  if (2 * static_cast<int>(grid.blocks.x * grid.blocks.y) > stream.multiprocessors)
    grid.shared_bytes = std::max(grid.shared_bytes, exclusive_bytes(stream));
  return grid;
}

}  // namespace

bool try_gemv(Stream& stream, const Gemm& gemm) {
  const int tokens = gemm.x.rows;
  const Segment& first = gemm.segments.front();
  const int token_bytes = StagedTokens::bytes(first, tokens);
  // A tall matrix has no splits to add up. The split-K GEMM is then faster if it can start early,
  // as it does not wait for all of the tokens' columns.
  const bool tall = stream.overlap && 2 * gemm.strips() > kGemvWarps * stream.multiprocessors;
  if (tokens > 1 && (tokens > kGemvTokens || tall || token_bytes > stream.shared_bytes / 2))
    return false;
  // Every block repeats the norm, which is too costly for more than one token.
  const bool normed = gemm.source.x.data != nullptr && tokens == 1;
  const SplitK splits = SplitK::of(stream, first, gemm.strips());
  Problem p{.norm_threads = normed ? RowShare::threads_for(gemm.x.stride) : 0,
            .in_bulk = stream.overlap && first.col_tiles % kSplitTiles == 0,
            .sums_offset = token_bytes,
            .splits = splits,
            .split_count = Divisor::of(splits.count),
            .token_count = Divisor::of(tokens),
            .x = gemm.x,
            .out = gemm.out,
            .source = gemm.source,
            .next = NextRuns::of(stream, gemm.next)};
  const Grid grid = plan(stream, gemm, p);
  if (grid.blocks.x == 0) return false;
  stream.note("gemm/gemv");
  if (!normed) normalise_source(stream, gemm);
  stream.launch(gemv_kernel, grid, p);
  return true;
}

}  // namespace tessera::gpu
