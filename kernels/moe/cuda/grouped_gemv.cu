// The grouped GEMM in decode, for experts that have few tokens each: a GEMV for each expert tile.
//
// Work      A block has some strips of one expert tile, whose tokens stay in shared memory. Each
// warp
//           streams whole strips. Several blocks share a multiprocessor, so one's start is hidden
//           behind the others' streams.
// Numerics  As in split_k.h.
// Roofline  Bound by memory: the 111 experts that 32 rows choose from Qwen3-30B-A3B's 128 have 202
// MB
//           of gate and up rows, or 67 us at 3.03 TB/s.
#include <algorithm>

#include "kernels/gemm/cuda/gemv.cuh"
#include "kernels/gemm/gpu/epilogue.cuh"
#include "kernels/knob.h"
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
  int blind_blocks, blind_bytes;
};

// Multiplies `count` strips, a panel apart, by up to kOctets * kGemvTokens tokens.
template <int kOctets>
GPU_INLINE void multiply_strips(const Problem& p, WeightRing& ring, const StagedTokens& tokens,
                                const ExpertTile& expert_tile, int strip, int count) {
  const Segment& segment = p.segment;
  const int token = expert_tile.first + lane_id() % 4 * 2;
  const auto offset = [](int i) { return Place{i / 2 * kGemvTokens + i % 2, 0}; };
  float row_scales[2 * kOctets];
#pragma unroll
  for (int i = 0; i < 2 * kOctets; ++i)
    row_scales[i] = p.groups.row_scales[min(token + offset(i).token, expert_tile.end - 1)];
#pragma unroll 1
  for (; count > 0; --count, strip += kWarps) {
    float2 totals[2 * kOctets] = {};
#pragma unroll 1
    for (int first = 0; first < segment.col_tiles; first += p.split_tiles) {
      const uint8_t* columns[kOctets];
#pragma unroll
      for (int i = 0; i < kOctets; ++i)
        columns[i] = tokens.octet(i * kGemvTokens, expert_tile.end - expert_tile.first, first);
      float sums[kOctets][4] = {};
      with_tile(segment.layout, [&](auto tag) GPU_INLINE_LAMBDA {
        multiply_split<typename decltype(tag)::Type>(
            segment, BoostWords::of(segment.boost), ring, columns,
            min(segment.col_tiles - first, p.split_tiles), sums);
      });
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i)
        totals[i] = {fmaf(segment.boost.unit, sums[i / 2][i % 2], totals[i].x),
                     fmaf(segment.boost.unit, sums[i / 2][i % 2 + 2], totals[i].y)};
    }
    emit_scaled(expert_tile.end, segment, p.out, totals, row_scales,
                {token, strip * kTileRows + lane_id() / 4 * 2}, offset);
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
  if (const int block = blockIdx.y * gridDim.x + blockIdx.x;
      block < p.blind_blocks && lane_id() == 0)
    prefetch_bulk(p.segment.data + (block * kWarps + warp) * p.blind_bytes, p.blind_bytes);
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
  if (token_count > kGemvTokens)
    multiply_strips<2>(p, ring, tokens, expert_tile, strip, count);
  else
    multiply_strips<1>(p, ring, tokens, expert_tile, strip, count);
}

}  // namespace

// An expert with more pairs than a tile holds is dequantised twice, so tiles hold twice the
// average.
int gemv_tile_tokens(const Stream& /*stream*/, const ExpertShape& shape, int pairs) {
  const int row_bytes = 2 * std::max(shape.hidden_size, shape.intermediate_size);
  if (knob("GG", 1) == 0) return 0;
  for (const int tokens : {kGemvTokens, 2 * kGemvTokens})
    if (2 * pairs <= tokens * shape.count && tokens * row_bytes <= kMaxTokenBytes) return tokens;
  return 0;
}

void grouped_gemv(Stream& stream, const Gemm& gemm, const Grouping& groups) {
  const int kBlockBytes = knob("GG_BLOCK", 128) << 10, kRingsBytes = knob("GG_RING", 40) << 10;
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
    if (groups.sources != nullptr && knob("GG_BLIND", 0) > 0)
      p.blind_blocks = 256, p.blind_bytes = knob("GG_BLIND", 0) * 512;
    stream.launch(grouped_gemv_kernel,
                  {dim3(ceil_div(segment.panels(), p.panels), groups.count), kWarps * kWarp,
                   p.rings_offset + kWarps * p.ring.bytes()},
                  p);
  }
}

}  // namespace tessera::gpu
