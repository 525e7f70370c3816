// The decode GEMM for more tokens than a GEMV takes. A `Core` supplies the matrix instruction:
//
//   kQuantum                    Strips that are multiplied together.
//   kMinTokens, kMaxTokens      The narrowest kernel and the widest.
//   Source, source(x, tokens)   What the producer reads the input through.
//   copy_tiles(...), kWriters   Fills a stage, whose barrier then gets so many arrivals.
//   multiply(sums, fragments, stage, await)   One round, after which the warp has left the stage.
//
// Work      One block on each multiprocessor has one split of a range of strips, so it reads only
//           that split of the tokens. A producer warp passes them through a ring. Each other warp
//           streams a strip at a time. With several splits, a second kernel adds up their sums.
// Numerics  As in split_k.h.
// Roofline  Bound by memory up to about 64 tokens, and then by the f16 rate.
#pragma once

#include <algorithm>

#include "kernels/arch/cuda/ring.cuh"
#include "kernels/gemm/cuda/block_shares.h"
#include "kernels/gemm/cuda/weight_ring.cuh"
#include "kernels/gemm/gpu/epilogue.cuh"

namespace tessera::gpu {

inline constexpr int kTokenStages = 8;                // At most.
inline constexpr int kTokenRowBytes = 2 * kTileCols;  // In one tile.
inline constexpr int kSwizzleBytes = 1024;            // A tile of tokens starts on a multiple.

// Consumer warps. Two sets of sums for 128 tokens need the registers that only eight can have.
constexpr int split_k_warps(int tokens, bool pairs) { return pairs && tokens > 64 ? 8 : 12; }
// The most tiles in a round, which is also a stage of the tokens' ring.
constexpr int round_tiles(int tokens) { return tokens <= 32 ? 4 : 128 / tokens; }

struct SplitKPart {
  Segment segment;
  RingPlan ring;
  int first_block;
  int all_strips;  // For each y of the grid, which is the block of a diagonal matrix.
  int strips;      // For a block,
  int warps;       // which takes so many in each pass.
  float* partial;
};

// Shared memory has the tokens' barriers, their stages and then the weights' rings.
template <class Core>
struct SplitKProblem {
  typename Core::Source source;
  int first_blocks[kLaunchSegments - 1];  // Of the later parts.
  int stages;
  SplitK splits;    // SplitK::outer()
  int chain_tiles;  // SplitK::tiles
  SplitKPart parts[kLaunchSegments];
  HalfRows x;
  Output out;
  NextRuns next;
};

// With kPairs, a block can take a pair of splits.
template <class Core, int kTokens, bool kPairs>
class SplitKBlock {
  static constexpr int kTileBytes = kTokens * kTokenRowBytes;
  using Sums = float[kTokens / 2];

 public:
  static constexpr int kStageBytes = round_tiles(kTokens) * kTileBytes;

  GPU_INLINE SplitKBlock(const SplitKProblem<Core>& p, uint8_t* memory)
      : p_(p),
        part_(p.parts[(blockIdx.x >= p.first_blocks[0]) + (blockIdx.x >= p.first_blocks[1])]),
        segment_(part_.segment),
        memory_(memory) {
    const int index = blockIdx.x - part_.first_block;
    const int skipped = index / p.splits.count * part_.strips;
    split_ = index % p.splits.count;
    tiles_ = p.splits.tiles_in(segment_, split_);
    strips_ = round_up(min(part_.all_strips - skipped, part_.strips), Core::kQuantum);
    first_strip_ = blockIdx.y * part_.all_strips + skipped;
  }

  GPU_INLINE void run() const {
    tokens().init(part_.warps, Core::kWriters);
    __syncthreads();
    start_next_kernel();
    const int warp = uniform_warp_id();
    if (warp < part_.warps) consume(warp);
    if (warp == part_.warps) produce();
  }

 private:
  GPU_INLINE Ring<kTokenStages>& tokens() const {
    return *reinterpret_cast<Ring<kTokenStages>*>(memory_);
  }
  GPU_INLINE uint8_t* stage(int slot) const { return memory_ + kSwizzleBytes + slot * kStageBytes; }
  GPU_INLINE int round() const { return min(part_.ring.slab_tiles, round_tiles(kTokens)); }
  GPU_INLINE int padded_tiles() const { return round_up(tiles_, part_.ring.slab_tiles); }

  GPU_INLINE void produce() const {
    const int first =
        segment_.first_tile + blockIdx.y * segment_.col_tiles + split_ * p_.splits.tiles;
    await_inputs();
    Cursor at;
    for (int strip = 0; strip < strips_; strip += part_.warps) {
#pragma unroll 1
      for (int tile = 0; tile < padded_tiles(); tile += round(), at.advance(p_.stages))
        Core::template copy_tiles<kTokens>(p_.source, first + tile, round(), stage(at.slot),
                                           tokens().acquire(at));
    }
    commit_copies();
    await_copies<0>();
  }

  GPU_INLINE void consume(int warp) const {
    const int count = ceil_div(strips_ - warp, part_.warps);
    WeightRing ring(part_.ring, stage(p_.stages) + warp * part_.ring.bytes());
    ring.init();
    ring.start(Runs::of(part_.ring, segment_, split_, first_strip_ + warp, part_.warps, count));
    await_inputs();
    Cursor at;
#pragma unroll 1
    for (int pass = 0; pass < count; ++pass) {
      Sums total = {};
      int left = tiles_;
#pragma unroll 1
      do {
        Sums sums = {};
        with_tile(segment_.layout, [&](auto tag) GPU_INLINE_LAMBDA {
          multiply<typename decltype(tag)::Type>(ring, at, min(left, p_.chain_tiles), sums);
        });
#pragma unroll
        for (int i = 0; i < kTokens / 2; ++i) total[i] = kPairs ? total[i] + sums[i] : sums[i];
        left -= p_.chain_tiles;
      } while (kPairs && left > 0);
      if (pass + 1 == count) p_.next.prefetch(warp);
      finish(first_strip_ + warp + pass * part_.warps, total);
    }
    if (count * part_.warps >= strips_) return;
    // The last pass has no strip for this warp, but the producer counts on it.
#pragma unroll 1
    for (int tile = 0; tile < padded_tiles(); tile += round(), at.advance(p_.stages)) {
      tokens().await(at);
      __syncwarp();
      tokens().release_by_warp(at.slot);
    }
  }

  template <class Tile>
  GPU_INLINE void multiply(WeightRing& ring, Cursor& at, int tiles, Sums& sums) const {
    constexpr int kSlab = Tile::kSlabTiles;
    const BoostWords boost = BoostWords::of(segment_.boost);
    constexpr int kRound = kSlab < round_tiles(kTokens) ? kSlab : round_tiles(kTokens);
#pragma unroll 1
    for (int left = tiles; left > 0; left -= kSlab) {
      const uint8_t* slab = ring.await();
#pragma unroll 1
      for (int first = 0; first < kSlab; first += kRound) {
        uint4 fragments[kRound * kTileSteps];
#pragma unroll
        for (int i = 0; i < kRound; ++i) {
          Tile tile = fetch_tile<Tile>(segment_, slab, (first + i) % unsigned{kSlab}, left);
          tile.expand(segment_);
#pragma unroll
          for (int step = 0; step < kTileSteps; ++step)
            fragments[i * kTileSteps + step] =
                bits_as<uint4>(tile.boosted_fragment(step, segment_, boost));
        }
        Core::multiply(sums, fragments, stage(at.slot), [&] { tokens().await(at); });
        tokens().release_by_warp(at.slot);
        at.advance(p_.stages);
      }
      ring.release<Tile>();
    }
  }

  GPU_INLINE void finish(int strip, const Sums& sums) const {
    constexpr int kCount = kTokens / 4, kBatch = kCount < 8 ? kCount : 8;
    const Place origin{lane_id() % 4 * 2, strip * kTileRows + lane_id() / 4 * 2};
    const float unit = segment_.boost.unit;
    const auto offset = [](int i) { return Place{i / 2 * 8 + i % 2, 0}; };
    const auto pair = [&](int i) {
      return float2{unit * sums[i / 2 * 4 + i % 2], unit * sums[i / 2 * 4 + i % 2 + 2]};
    };
    if (p_.splits.count > 1) {
      const unsigned rows = segment_.panels() * kPanelRows;
      float* start =
          settled(part_.partial + (split_ * p_.x.rows + origin.token) * rows + origin.row);
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        store_if(offset(i).token < p_.x.rows - origin.token,
                 reinterpret_cast<float2*>(start + offset(i).token * rows), pair(i));
      return;
    }
#pragma unroll
    for (int first = 0; first < kCount; first += kBatch) {
      float2 pairs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) pairs[i] = pair(first + i);
      emit(p_.x, segment_, p_.out, pairs, origin, [&](int i) { return offset(first + i); });
    }
  }

  const SplitKProblem<Core>& p_;
  const SplitKPart& part_;
  const Segment& segment_;
  uint8_t* const memory_;
  int split_, tiles_;
  int first_strip_, strips_;
};

template <class Core, int kTokens, bool kPairs>
__global__ void __launch_bounds__((split_k_warps(kTokens, kPairs) + 1) * kWarp, 1)
    split_k_kernel(const __grid_constant__ SplitKProblem<Core> p) {
  extern __shared__ __align__(kSwizzleBytes) uint8_t swizzled_memory[];
  SplitKBlock<Core, kTokens, kPairs>(p, swizzled_memory).run();
}

template <class Core, int kTokens, bool kPairs>
void launch_split_k(Stream& stream, const Gemm& gemm, SplitK splits) {
  constexpr int kRingBytes = 10 << 10, kRingsBytes = 112 << 10;
  constexpr int kStageBytes = SplitKBlock<Core, kTokens, kPairs>::kStageBytes;
  const int available = stream.shared_bytes - kSwizzleBytes;
  SplitKProblem<Core> p{.source = Core::source(gemm.x, kTokens),
                        .splits = splits.outer(),
                        .chain_tiles = splits.tiles,
                        .x = gemm.x,
                        .out = gemm.out,
                        .next = NextRuns::of(stream, gemm.next)};
  const BlockShares shares(stream, gemm, p.splits.count, Core::kQuantum);
  auto* partial = static_cast<float*>(stream.scratch);
  int blocks = 0, warps = 0, rings_bytes = 0;
  for (size_t i = 0; i < kLaunchSegments; ++i) {
    if (i > 0) p.first_blocks[i - 1] = blocks;
    if (i >= gemm.segments.size()) continue;
    const Segment& segment = gemm.segments[i];
    SplitKPart& part = p.parts[i];
    part = {segment, {},     blocks, strips_to_compute(gemm, segment), shares.strips(segment),
            0,       partial};
    for (int most = split_k_warps(kTokens, kPairs); part.ring.depth == 0; most -= Core::kQuantum) {
      part.warps = round_up(ceil_div(part.strips, ceil_div(part.strips, most)), Core::kQuantum);
      part.ring =
          RingPlan::of(stream, segment, p.splits, part.warps,
                       std::min(kRingsBytes, part.warps * kRingBytes), available - 2 * kStageBytes);
    }
    warps = std::max(warps, part.warps);
    rings_bytes = std::max(rings_bytes, part.warps * part.ring.bytes());
    blocks += shares.ranges(segment) * p.splits.count;
    partial += p.splits.count * gemm.x.rows * segment.panels() * kPanelRows;
  }
  p.stages = std::min((available - rings_bytes) / kStageBytes, kTokenStages);
  const int shared_bytes =
      std::max(kSwizzleBytes + p.stages * kStageBytes + rings_bytes, exclusive_bytes(stream));
  stream.launch(split_k_kernel<Core, kTokens, kPairs>,
                {dim3(blocks, gemm.segments.front().blocks), (warps + 1) * kWarp, shared_bytes}, p);
  if (p.splits.count > 1)
    finish_splits(stream, gemm, static_cast<const float*>(stream.scratch), p.splits.count);
}

// The GEMM of `count` tokens from `first` on.
inline Gemm some_tokens(Gemm gemm, int first, int count) {
  const auto cut = [&](const HalfRows& all) {
    return HalfRows{all.row_scales + first, all.row(first), count, all.stride};
  };
  gemm.x = cut(gemm.x);
  if (gemm.out.mode == Output::Mode::kGated)
    gemm.out.gated = cut(gemm.out.gated);
  else
    gemm.out.data += static_cast<size_t>(first) * gemm.out.stride;
  return gemm;
}

template <class Core, int kTokens = Core::kMaxTokens>
void launch_narrowest(Stream& stream, const Gemm& gemm) {
  if constexpr (kTokens > Core::kMinTokens)
    if (gemm.x.rows <= kTokens / 2) return launch_narrowest<Core, kTokens / 2>(stream, gemm);
  const SplitK splits = SplitK::of(stream, gemm.segments.front(), gemm.strips());
  if constexpr (split_k_warps(kTokens, false) > split_k_warps(kTokens, true))
    if (!splits.paired()) return launch_split_k<Core, kTokens, false>(stream, gemm, splits);
  launch_split_k<Core, kTokens, true>(stream, gemm, splits);
}

template <class Core>
void gemm_decode(Stream& stream, const Gemm& gemm) {
  if (try_gemv(stream, gemm)) return;
  stream.note(Core::kName);
  normalise_source(stream, gemm);
  for (int first = 0; first < gemm.x.rows; first += Core::kMaxTokens)
    launch_narrowest<Core>(
        stream, some_tokens(gemm, first, std::min(gemm.x.rows - first, Core::kMaxTokens)));
}

}  // namespace tessera::gpu
