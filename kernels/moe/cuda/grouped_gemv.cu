// The grouped GEMM in decode, for experts that have few tokens each: a GEMV for each expert tile.
//
// Work      A block has some strips of one expert tile, whose tokens stay in shared memory. Each
//           warp streams whole strips. Several blocks share a multiprocessor, so one's start is
//           hidden behind the others' streams.
// Numerics  As in split_k.h.
// Roofline  Bound by memory: the 111 experts that 32 rows choose from Qwen3-30B-A3B's 128 have
//           202 MB of gate and up rows, or 67 us at 3.03 TB/s.
#include <algorithm>

#include "kernels/gemm/cuda/gemv.cuh"
#include "kernels/gemm/gpu/epilogue.cuh"
#include "kernels/moe/cuda/grouped_gemv.h"

namespace tessera::gpu {
namespace {

constexpr int kWarps = kPanelRows / kTileRows;  // So every warp has as many strips.
constexpr int kMaxTokenBytes = 64 << 10;

// Shared memory has the tokens and then the rings.
struct Problem {
  HalfRows x;
  Segment segment;
  Output out;
  Grouping groups;
  RingPlan ring;
  int split_tiles;
  int panels;  // For a block.
  int rings_offset;
};

// Multiplies `count` strips, a panel apart, by the expert tile's tokens.
GPU_INLINE void multiply_strips(const Problem& p, WeightRing& ring, const StagedTokens& tokens,
                                const ExpertTile& expert_tile, int strip, int count) {
  const Segment& segment = p.segment;
  const int token = expert_tile.first + lane_id() % 4 * 2;
  const float row_scales[] = {p.groups.row_scales[min(token, expert_tile.end - 1)],
                              p.groups.row_scales[min(token + 1, expert_tile.end - 1)]};
#pragma unroll 1
  for (; count > 0; --count, strip += kWarps) {
    float2 totals[2] = {};
#pragma unroll 1
    for (int first = 0; first < segment.col_tiles; first += p.split_tiles) {
      const uint8_t* columns = tokens.octet(0, expert_tile.end - expert_tile.first, first);
      float sums[4] = {};
      with_tile(segment.layout, [&](auto tag) GPU_INLINE_LAMBDA {
        multiply_split<typename decltype(tag)::Type>(
            segment, BoostWords::of(segment.boost), ring, columns,
            min(segment.col_tiles - first, p.split_tiles), sums);
      });
#pragma unroll
      for (int i = 0; i < 2; ++i)
        totals[i] = {fmaf(segment.boost.unit, sums[i], totals[i].x),
                     fmaf(segment.boost.unit, sums[i + 2], totals[i].y)};
    }
    emit_scaled(expert_tile.end, segment, p.out, totals, row_scales,
                {token, strip * kTileRows + lane_id() / 4 * 2}, [](int i) { return Place{i, 0}; });
  }
}

// The grid is (panels, expert tile).
__global__ void __launch_bounds__(kWarps* kWarp, 3)
    grouped_gemv_kernel(const __grid_constant__ Problem p) {
  const int warp = uniform_warp_id(), first_panel = blockIdx.x * p.panels;
  const int strip = first_panel * kWarps + warp;
  const int count = min(p.segment.panels() - first_panel, p.panels);
  const StagedTokens tokens{dynamic_shared(), StagedTokens::padded(p.segment)};
  WeightRing ring(p.ring, dynamic_shared() + p.rings_offset + warp * p.ring.bytes());
  ring.init();
  // The down projection starts only when gate and up have found the pairs sorted, so it can fill
  // its rings before it waits.
  const bool follows_sort = p.groups.sources != nullptr;
  if (follows_sort) await_inputs();
  start_next_kernel();
  const auto expert_tile = bits_as<ExpertTile>(
      __ldcg(reinterpret_cast<const int4*>(p.groups.expert_tiles + blockIdx.y)));
  const int token_count = uniform(expert_tile.end - expert_tile.first);
  if (token_count == 0) return await_inputs();
  ring.start(Runs::of(p.ring, p.segment, 0,
                      uniform(expert_tile.expert) * p.segment.strips() + strip, kWarps, count));
  await_inputs();
#pragma unroll 1
  for (int i = warp; i < token_count; i += kWarps)
    tokens.copy(i, p.x.row(p.groups.source(expert_tile.first + i)), p.x.stride, lane_id(), kWarp);
  commit_copies();
  await_copies<0>();
  __syncthreads();
  multiply_strips(p, ring, tokens, expert_tile, strip, count);
}

}  // namespace

// An expert with more pairs than a tile holds is dequantised twice, so tiles hold twice the
// average.
int gemv_tile_tokens(const Stream& /*stream*/, const ExpertShape& shape, int pairs) {
  const int row_bytes = 2 * std::max(shape.hidden_size, shape.intermediate_size);
  const bool suits =
      2 * pairs <= kGemvTokens * shape.count && kGemvTokens * row_bytes <= kMaxTokenBytes;
  return suits ? kGemvTokens : 0;
}

void grouped_gemv(Stream& stream, const Gemm& gemm, const Grouping& groups) {
  constexpr int kBlockBytes = 128 << 10, kRingsBytes = 40 << 10;
  stream.note("gemm/grouped-gemv");
  for (const Segment& segment : gemm.segments) {
    const SplitK whole = SplitK::whole(segment);
    Problem p{.x = gemm.x,
              .segment = segment,
              .out = gemm.out,
              .groups = groups,
              .split_tiles = groups.split_tiles > 0 ? groups.split_tiles : whole.tiles,
              .panels = ceil_div(kBlockBytes, kWarps * segment.strip_bytes),
              .rings_offset = StagedTokens::bytes(segment, groups.tokens)};
    p.ring = RingPlan::of(stream, segment, whole, kWarps, kRingsBytes,
                          stream.shared_bytes - kStaticBytes - p.rings_offset);
    stream.launch(grouped_gemv_kernel,
                  {dim3(ceil_div(segment.panels(), p.panels), groups.count), kWarps * kWarp,
                   p.rings_offset + kWarps * p.ring.bytes()},
                  p);
  }
}

}  // namespace tessera::gpu
