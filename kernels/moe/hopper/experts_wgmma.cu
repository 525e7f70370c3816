// The grouped GEMM on Hopper: each expert tile of tokens meets its own expert's weights.
//
// Work      One persistent block on each multiprocessor takes jobs of 256 rows x one expert tile,
//           which is as wide as its tokens need: 16 to 128. A warpgroup of producers gathers the
//           tokens and copies packed slabs. Four more each dequantise a round of tiles and then
//           multiply it; one's MMAs hide the others' dequantising.
// Numerics  f16 weights and activations, f32 sums.
// Roofline  A weight tile takes 2 cycles of a tensor core for each token, and 120 to 180
//           instructions: up to 100 tokens an expert, the bound is dequantising or memory, and then
//           the f16 rate.
#include <algorithm>

#include "kernels/arch/gpu/fragments.cuh"
#include "kernels/arch/hopper/tma.cuh"
#include "kernels/arch/hopper/wgmma_widths.cuh"
#include "kernels/gemm/gpu/epilogue.cuh"
#include "kernels/moe/cuda/expert_kernels.h"
#include "kernels/quant/gpu/tiles.cuh"

namespace tessera::gpu {
namespace {

constexpr int kStrips = 16;  // One for each consumer warp.
constexpr int kProducerWarps = kWarpgroup / kWarp;
constexpr int kThreads = (kStrips + kProducerWarps) * kWarp;
constexpr int kMaxStages = 16;
constexpr int kHalfExpertTile = kLargeExpertTile / 2;

struct Problem {
  HalfRows x;
  Segment segment;
  Output out;
  Grouping groups;
  int bands;                   // Of kStrips strips.
  int slab_tiles, slab_bytes;  // Of one stage: slabs shorter than a round are copied together.
  int token_stages, slab_stages;
  int slabs_offset;
};

struct alignas(1024) Rings {
  Ring<kMaxStages> tokens, slabs;

  GPU_INLINE void init() {
    if (threadIdx.x >= kMaxStages) return;
    tokens.full[threadIdx.x].init(kWarpgroup);
    slabs.full[threadIdx.x].init(kProducerWarps);
    tokens.empty[threadIdx.x].init(kStrips);
    slabs.empty[threadIdx.x].init(kStrips);
    publish_shared();
  }
};

// Weight tiles between two visits to the rings. Small expert tiles leave registers for two, and
// would otherwise wait on the latency of a visit.
constexpr int round_tiles(int tokens) { return tokens == kLargeExpertTile ? 1 : 2; }

// Shared memory holds the rings' barriers, then the tokens' stages, then the slabs'.
class Shared {
 public:
  static constexpr int kTokenBytes = kLargeExpertTile * kPanelRowBytes;

  // The shuffle keeps the address in a register. Otherwise each use would read a special one.
  GPU_INLINE explicit Shared(const Problem& p)
      : p_(p),
        start_(static_cast<uint8_t*>(__cvta_shared_to_generic(
            __shfl_sync(0xffffffff, shared_address(aligned_shared()), 0)))) {}

  GPU_INLINE Rings& rings() const { return *reinterpret_cast<Rings*>(start_); }
  GPU_INLINE uint8_t* tokens(int slot) const {
    return start_ + (sizeof(Rings) + slot * kTokenBytes);
  }
  GPU_INLINE uint8_t* slab(int slot, int strip) const {
    return start_ + (p_.slabs_offset + (slot * kStrips + strip) * p_.slab_bytes);
  }

 private:
  const Problem& p_;
  uint8_t* const start_;
};

// Calls visit(expert tile, first strip). Rounds go forwards and backwards over the blocks, which
// evens out the tiles' falling sizes.
template <class Visit>
GPU_INLINE void for_each_job(const Problem& p, Visit visit) {
  for (unsigned round = 0;; ++round) {
    const unsigned job = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (job / p.bands >= p.groups.count) return;
    const ExpertTile expert_tile = p.groups.expert_tiles[job / p.bands];
    if (expert_tile.first == expert_tile.end) return;
    visit(expert_tile, job % p.bands * kStrips);
  }
}

template <int kTokens>
class Producer {
 public:
  GPU_INLINE explicit Producer(const Problem& p) : p_(p) {}

  GPU_INLINE void run(const ExpertTile& expert_tile, int first_strip) {
    const int tokens = expert_tile.end - expert_tile.first - thread() / kChunks;
    uint32_t chunks[kPasses];  // Where this thread's share of each of its tokens starts.
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int place =
          min(expert_tile.first + i * kPassTokens + thread() / kChunks, expert_tile.end - 1);
      chunks[i] = p_.groups.source(place) * (p_.x.stride / 8U) + thread() % kChunks;
    }
    // Past the last strip, any weights will do.
    const int strips = p_.segment.strips();
    const int strip = expert_tile.expert * strips + min(first_strip + own_strip(), strips - 1);
    for (int tile = 0, offset = 0; tile < p_.segment.col_tiles; tile += round_tiles(kTokens)) {
      if ((tile & (p_.slab_tiles - 1)) == 0) {
        copy_slabs(strip, offset);
        offset += p_.slab_bytes;
      }
      copy_tokens(chunks, tokens, tile);
    }
  }

 private:
  static constexpr int kChunks = kPanelRowBytes / kChunkBytes;
  static constexpr int kPassTokens = kWarpgroup / kChunks;
  static constexpr int kPasses = kTokens / kPassTokens;
  static constexpr int kWarpStrips = kStrips / kProducerWarps;

  GPU_INLINE static int thread() { return threadIdx.x % kWarpgroup; }
  GPU_INLINE static int own_strip() { return thread() / kWarp * kWarpStrips + lane_id(); }

  // With small expert tiles, most experts have only one.
  GPU_INLINE void copy_slabs(int strip, int offset) {
    const int bytes = min(p_.segment.strip_bytes - offset, p_.slab_bytes);
    Barrier& full = shared_.rings().slabs.acquire(slabs_);
    if (lane_id() == 0) full.arrive_expecting(kWarpStrips * bytes);
    __syncwarp();
    if (lane_id() < kWarpStrips)
      (kTokens < kLargeExpertTile ? stream_bulk : copy_bulk)(
          shared_.slab(slabs_.slot, own_strip()), p_.segment.strip(strip) + offset, bytes, full);
    slabs_.advance(p_.slab_stages);
  }

  // Rows past the expert tile's end keep what they held: nobody reads their sums. A tile of columns
  // past the last one is zeros.
  GPU_INLINE void copy_tokens(const uint32_t (&chunks)[kPasses], int tokens, int tile) {
    Barrier& full = shared_.rings().tokens.acquire(tokens_);
    uint8_t* to = SharedTile<kPanelRowBytes>{shared_.tokens(tokens_.slot)}.at(thread() / kChunks,
                                                                              thread() % kChunks);
#pragma unroll
    for (int box = 0; box < round_tiles(kTokens); ++box) {
      const bool present = box == 0 || tile + box < p_.segment.col_tiles;
      const auto* from =
          reinterpret_cast<const uint4*>(p_.x.values) + (present ? tile + box : 0) * kChunks;
#pragma unroll
      for (int i = 0; i < kPasses; ++i)
        if (i * kPassTokens < tokens)
          copy_async(to + (box * kTokens + i * kPassTokens) * kPanelRowBytes, from + chunks[i],
                     present);
    }
    full.arrive_after_copies();
    tokens_.advance(p_.token_stages);
  }

  const Problem& p_;
  const Shared shared_{p_};
  Cursor slabs_, tokens_;
};

template <int kTokens>
class Consumer {
  static constexpr int kRound = round_tiles(kTokens);
  using Sums = float[kTokens / 2];
  using Fragments = uint4[kRound * kTileSteps];
  using RowScales = float[kTokens / kWarp];

 public:
  GPU_INLINE Consumer(const Problem& p, int strip) : p_(p), strip_(strip) {}

  GPU_INLINE void run(const ExpertTile& expert_tile, int first_strip) {
    const int tokens = __shfl_sync(0xffffffff, expert_tile.end - expert_tile.first, 0);
    RowScales row_scales;
#pragma unroll
    for (int i = 0; i < kTokens / kWarp; ++i)
      row_scales[i] =
          p_.groups.row_scales[min(expert_tile.first + i * kWarp + lane_id(), expert_tile.end - 1)];
    // Only decode splits the columns, and only its tiles leave registers for a second set of sums.
    constexpr bool kSplits = kTokens == kSmallTileTokens;
    const int tiles = p_.segment.col_tiles;
    const int split = kSplits && p_.groups.split_tiles > 0 ? p_.groups.split_tiles : tiles;
    Sums sums, total = {};
    int first = 0;
#pragma unroll 1
    do {
      const int end = min(first + split, tiles);
      with_tile(p_.segment.layout, [&](auto tag) GPU_INLINE_LAMBDA {
#pragma unroll 1
        for (int index = first; index < end; index += kRound) {
          Fragments fragments;
          const bool last = dequantise<typename decltype(tag)::Type>(index, fragments);
          multiply(fragments, tokens, index > first, sums);
          if (!last) continue;
          shared_.rings().slabs.release_by_warp(slabs_.slot);
          slabs_.advance(p_.slab_stages);
        }
      });
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) total[i] += sums[i];
      first = end;
    } while (kSplits && first < tiles);
    if (first_strip + strip_ < p_.segment.strips())
      finish(kSplits ? total : sums, row_scales,
             {expert_tile.first, (first_strip + strip_) * kTileRows}, tokens);
  }

 private:
  // Returns whether that was the last round of its slabs.
  template <class Tile>
  GPU_INLINE bool dequantise(unsigned index, Fragments& fragments) {
    constexpr unsigned kStageTiles = Tile::kSlabTiles < kRound ? kRound : Tile::kSlabTiles;
    const unsigned within = index % kStageTiles;
    if (within == 0) shared_.rings().slabs.await(slabs_);
    Tile tiles[kRound];
#pragma unroll
    for (int i = 0; i < kRound; ++i) {
      // Past the last tile, any finite weights will do.
      const bool present = i == 0 || Tile::kSharesFactors || index + i < p_.segment.col_tiles;
      tiles[i].read(p_.segment, shared_.slab(slabs_.slot, strip_), present ? within | i : within,
                    lane_id());
    }
#pragma unroll
    for (int step = 0; step < kRound * kTileSteps; ++step)
      fragments[step] = bits_as<uint4>(
          tiles[step / kTileSteps].boosted_fragment(step % kTileSteps, p_.segment, boost_));
    pin(fragments);
    return within + kRound == kStageTiles || index + kRound >= p_.segment.col_tiles;
  }

  GPU_INLINE void multiply(const Fragments& fragments, int tokens, bool add, Sums& sums) {
    shared_.rings().tokens.await(tokens_);
    multiply_within<16, kTokens>(fragments, tokens, add, sums);
    shared_.rings().tokens.release_by_warp(tokens_.slot);
    tokens_.advance(p_.token_stages);
  }

  // With the narrowest instruction from kMin to kMax that covers the tokens.
  template <int kMin, int kMax>
  GPU_INLINE void multiply_within(const Fragments& fragments, int tokens, bool add, Sums& sums) {
    if constexpr (kMin < kMax) {
      constexpr int kMiddle = (kMin + kMax) / 32 * 16;
      if (tokens <= kMiddle)
        multiply_within<kMin, kMiddle>(fragments, tokens, add, sums);
      else
        multiply_within<kMiddle + 16, kMax>(fragments, tokens, add, sums);
    } else {
      auto& used = reinterpret_cast<float(&)[kMax / 2]>(sums);
      const Descriptor box = Descriptor::of(shared_.tokens(tokens_.slot));
      wgmma_begin();
#pragma unroll
      for (int step = 0; step < kRound * kTileSteps; ++step)
        wgmma(
            used, fragments[step],
            box + step / kTileSteps * kTokens * kPanelRowBytes + step % kTileSteps * kStepCols * 2,
            add || step > 0);
      wgmma_commit();
      wgmma_wait<0>();
      pin(used);
    }
  }

  GPU_INLINE void finish(const Sums& sums, const RowScales& row_scales, Place corner,
                         int tokens) const {
    constexpr int kBatch = 4;  // Of 16 tokens.
    const float unit = p_.segment.boost.unit;
    const Place origin{corner.token + lane_id() % 4 * 2, corner.row + lane_id() / 4 * 2};
    const auto offset = [](int i) { return Place{i / 2 * 8 + i % 2, 0}; };
#pragma unroll
    for (int first = 0; first < kTokens / 4; first += kBatch) {
      if (offset(first).token >= tokens) break;
      float2 pairs[kBatch];
      float own_scales[kBatch];
#pragma unroll
      for (int i = first; i < first + kBatch; ++i) {
        const int token = offset(i).token;
        pairs[i - first] = {unit * sums[i / 2 * 4 + i % 2], unit * sums[i / 2 * 4 + i % 2 + 2]};
        own_scales[i - first] =
            __shfl_sync(0xffffffff, row_scales[token / kWarp], token % kWarp + lane_id() % 4 * 2);
      }
      emit_scaled(corner.token + tokens, p_.segment, p_.out, pairs, own_scales, origin,
                  [&](int i) { return offset(first + i); });
    }
  }

  const Problem& p_;
  const Shared shared_{p_};
  const BoostWords boost_ = BoostWords::of(p_.segment.boost);
  const int strip_;
  Cursor slabs_, tokens_;
};

template <int kTokens>
__global__ void __launch_bounds__(kThreads, 1) experts_kernel(const __grid_constant__ Problem p) {
  Shared(p).rings().init();
  __syncthreads();
  begin_kernel();

  const int warp = uniform_warp_id();
  if (warp >= kStrips) {
    shrink_registers<32>();
    Producer<kTokens> producer(p);
    for_each_job(p, [&](const ExpertTile& expert_tile, int strip)
                        GPU_INLINE_LAMBDA { producer.run(expert_tile, strip); });
    commit_copies();
    await_copies<0>();
  } else {
    grow_registers<112>();
    Consumer<kTokens> consumer(p, warp);
    for_each_job(p, [&](const ExpertTile& expert_tile, int strip)
                        GPU_INLINE_LAMBDA { consumer.run(expert_tile, strip); });
  }
}

// Divides shared memory so that both rings reach about equally far ahead. Returns its size.
int size_rings(Problem& p) {
  constexpr int kAvailable = kHopperSharedBytes - sizeof(Rings);
  const int slab_bytes = kStrips * p.slab_bytes;
  const int slab_rounds = p.slab_tiles / round_tiles(p.groups.tokens);
  const int token_bytes = slab_rounds * Shared::kTokenBytes;
  p.slab_stages = std::max((kAvailable + token_bytes / 2) / (slab_bytes + token_bytes), 2);
  p.token_stages = (kAvailable - p.slab_stages * slab_bytes) / Shared::kTokenBytes;
  p.slabs_offset = sizeof(Rings) + p.token_stages * Shared::kTokenBytes;
  static_assert(kAvailable / Shared::kTokenBytes < kMaxStages);
  return p.slabs_offset + p.slab_stages * slab_bytes;
}

}  // namespace

void grouped_wgmma(Stream& stream, const Gemm& gemm, const Grouping& groups) {
  stream.note("gemm/grouped-wgmma");
  for (const Segment& segment : gemm.segments) {
    Problem p{.x = gemm.x,
              .segment = segment,
              .out = gemm.out,
              .groups = groups,
              .bands = ceil_div(segment.strips(), kStrips)};
    with_tile(segment.layout, [&](auto tag) {
      using Tile = typename decltype(tag)::Type;
      p.slab_tiles = std::max(Tile::kSlabTiles, round_tiles(groups.tokens));
      p.slab_bytes = Tile::strip_bytes(segment, p.slab_tiles);
    });
    const int shared_bytes = size_rings(p);
    const int blocks = std::min(p.groups.count * p.bands, stream.multiprocessors);
    stream.launch(groups.tokens == kLargeExpertTile  ? experts_kernel<kLargeExpertTile>
                  : groups.tokens == kHalfExpertTile ? experts_kernel<kHalfExpertTile>
                                                     : experts_kernel<kSmallTileTokens>,
                  {dim3(blocks), kThreads, shared_bytes}, p);
  }
}

}  // namespace tessera::gpu
