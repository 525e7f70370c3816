// The grouped product on Hopper: each bundle of tokens meets its own expert's weights.
//
// Work      One persistent block on each multiprocessor takes jobs of 256 rows x one bundle, which
//           is as wide as its tokens need: 16 to 128. A warpgroup of producers gathers the tokens
//           and copies packed slabs. Four more each dequantise a tile and then multiply it; one's
//           product hides the others' dequantising.
// Numerics  f16 weights and activations, f32 sums.
// Roofline  A tile takes 2 cycles of a tensor core for each token, and about 120 instructions: up
//           to 60 tokens an expert, the bound is dequantising or memory, and then the f16 rate.
#include <algorithm>

#include "kernels/cuda/expert_kernels.h"
#include "kernels/cuda/hopper/tma.cuh"
#include "kernels/cuda/hopper/wgmma_widths.cuh"
#include "kernels/gpu/epilogue.cuh"
#include "kernels/gpu/fragments.cuh"
#include "kernels/gpu/tiles.cuh"

namespace tessera::gpu {
namespace {

constexpr int kStrips = 16;  // One for each consumer warp.
constexpr int kProducerWarps = kWarpgroup / kWarp;
constexpr int kThreads = (kStrips + kProducerWarps) * kWarp;
constexpr int kMaxStages = 16;

struct Problem {
  HalfRows x;
  Segment segment;
  Output out;
  Grouping groups;
  int bands;  // Of kStrips strips.
  int slab_tiles, slab_bytes;
  int box_bytes;  // A tile's columns of one bundle.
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

// Shared memory holds the rings' barriers, then the tokens' stages, then the slabs'.
GPU_INLINE Rings& rings() { return *reinterpret_cast<Rings*>(aligned_shared()); }
GPU_INLINE uint8_t* token_stage(const Problem& p, int slot) {
  return aligned_shared() + sizeof(Rings) + slot * p.box_bytes;
}
GPU_INLINE uint8_t* slab_stage(const Problem& p, int slot, int strip) {
  return aligned_shared() + p.slabs_offset + (slot * kStrips + strip) * p.slab_bytes;
}

// Counts as one arrival, once all of this thread's copy_async() have landed.
GPU_INLINE void arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address())
               : "memory");
}

// Calls visit(bundle, first strip). Rounds go forwards and backwards over the blocks, which evens
// out the bundles' falling widths.
template <class Visit>
GPU_INLINE void for_each_job(const Problem& p, Visit visit) {
  for (unsigned round = 0;; ++round) {
    const unsigned job = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (job / p.bands >= p.groups.count) return;
    const Bundle bundle = p.groups.bundles[job / p.bands];
    if (bundle.first == bundle.end) return;
    visit(bundle, job % p.bands * kStrips);
  }
}

class Producer {
 public:
  GPU_INLINE explicit Producer(const Problem& p) : p_(p) {}

  GPU_INLINE void run(const Bundle& bundle, int first_strip) {
    const int tokens = bundle.end - bundle.first - thread() / kChunks;
    uint32_t chunks[kPasses];  // Where this thread's share of each of its tokens starts.
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int place = min(bundle.first + i * kPassTokens + thread() / kChunks, bundle.end - 1);
      chunks[i] = p_.groups.source(place) * (p_.x.stride / 8U) + thread() % kChunks;
    }
    // Past the last strip, any weights will do.
    const int strips = p_.segment.strips();
    const int strip = bundle.expert * strips + min(first_strip + own_strip(), strips - 1);
    for (int tile = 0, offset = 0; tile < p_.segment.col_tiles; ++tile) {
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
  static constexpr int kPasses = kWideBundle / kPassTokens;
  static constexpr int kWarpStrips = kStrips / kProducerWarps;

  GPU_INLINE static int thread() { return threadIdx.x % kWarpgroup; }
  GPU_INLINE static int own_strip() { return thread() / kWarp * kWarpStrips + lane_id(); }

  GPU_INLINE void copy_slabs(int strip, int offset) {
    const int bytes = min(p_.segment.strip_bytes - offset, p_.slab_bytes);
    Barrier& full = rings().slabs.acquire(slabs_);
    if (lane_id() == 0) full.arrive_expecting(kWarpStrips * bytes);
    __syncwarp();
    if (lane_id() < kWarpStrips)
      copy_bulk(slab_stage(p_, slabs_.slot, own_strip()), p_.segment.strip(strip) + offset, bytes,
                full);
    slabs_.advance(p_.slab_stages);
  }

  // Rows past the bundle's end keep what they held: nobody reads their sums.
  GPU_INLINE void copy_tokens(const uint32_t (&chunks)[kPasses], int tokens, int tile) {
    Barrier& full = rings().tokens.acquire(tokens_);
    uint8_t* to = SharedTile<kPanelRowBytes>{token_stage(p_, tokens_.slot)}.at(thread() / kChunks,
                                                                               thread() % kChunks);
    const auto* from = reinterpret_cast<const uint4*>(p_.x.values) + tile * kChunks;
#pragma unroll
    for (int i = 0; i < kPasses; ++i)
      if (i * kPassTokens < tokens)
        copy_async(to + i * kPassTokens * kPanelRowBytes, from + chunks[i]);
    arrive_after_copies(full);
    tokens_.advance(p_.token_stages);
  }

  const Problem& p_;
  Cursor slabs_, tokens_;
};

class Consumer {
  using Sums = float[kWideBundle / 2];
  using Fragments = uint4[kTileSteps];
  using Units = float[kWideBundle / kWarp];

 public:
  GPU_INLINE Consumer(const Problem& p, int strip) : p_(p), strip_(strip) {}

  GPU_INLINE void run(const Bundle& bundle, int first_strip) {
    const int tokens = __shfl_sync(0xffffffff, bundle.end - bundle.first, 0);
    Units units;
#pragma unroll
    for (int i = 0; i < kWideBundle / kWarp; ++i)
      units[i] = p_.groups.units[min(bundle.first + i * kWarp + lane_id(), bundle.end - 1)];
    Sums sums;
    with_tile(p_.segment.layout, [&](auto tag) GPU_INLINE_LAMBDA {
#pragma unroll 1
      for (int index = 0; index < p_.segment.col_tiles; ++index) {
        Fragments fragments;
        dequantise<typename decltype(tag)::Type>(index, fragments);
        multiply(fragments, tokens, index > 0, sums);
      }
    });
    if (first_strip + strip_ < p_.segment.strips())
      finish(sums, units, {bundle.first, (first_strip + strip_) * kTileRows}, tokens);
  }

 private:
  template <class Tile>
  GPU_INLINE void dequantise(unsigned index, Fragments& fragments) {
    const unsigned within = index % Tile::kSlabTiles;
    if (within == 0) rings().slabs.await(slabs_);
    Tile tile;
    tile.read(slab_stage(p_, slabs_.slot, strip_), within, lane_id());
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step)
      fragments[step] = bits_as<uint4>(weight_fragment(tile, step, p_.segment));
    pin(fragments);
    if (within == Tile::kSlabTiles - 1 || index + 1 == p_.segment.col_tiles) {
      __syncwarp();
      rings().slabs.release_by_warp(slabs_.slot);
      slabs_.advance(p_.slab_stages);
    }
  }

  GPU_INLINE void multiply(const Fragments& fragments, int tokens, bool add, Sums& sums) {
    rings().tokens.await(tokens_);
    multiply_within<16, kWideBundle>(fragments, tokens, add, sums);
    rings().tokens.release_by_warp(tokens_.slot);
    tokens_.advance(p_.token_stages);
  }

  // With the narrowest instruction from kLeast to kMost that covers the tokens.
  template <int kLeast, int kMost>
  GPU_INLINE void multiply_within(const Fragments& fragments, int tokens, bool add, Sums& sums) {
    if constexpr (kLeast < kMost) {
      constexpr int kMiddle = (kLeast + kMost) / 32 * 16;
      if (tokens <= kMiddle)
        multiply_within<kLeast, kMiddle>(fragments, tokens, add, sums);
      else
        multiply_within<kMiddle + 16, kMost>(fragments, tokens, add, sums);
    } else {
      auto& used = reinterpret_cast<float(&)[kMost / 2]>(sums);
      const Descriptor box = Descriptor::of(token_stage(p_, tokens_.slot));
      begin_products();
#pragma unroll
      for (int step = 0; step < kTileSteps; ++step)
        wgmma(used, fragments[step], box + step * kStepCols * 2, add || step > 0);
      commit_products();
      await_products<0>();
      pin(used);
    }
  }

  GPU_INLINE void finish(const Sums& sums, const Units& units, Place corner, int tokens) const {
    constexpr int kBatch = 4;  // Of 16 tokens.
    const Place origin{corner.token + lane_id() % 4 * 2, corner.row + lane_id() / 4 * 2};
    const auto offset = [](int i) { return Place{i / 2 * 8 + i % 2, 0}; };
#pragma unroll
    for (int first = 0; first < kWideBundle / 4; first += kBatch) {
      if (offset(first).token >= tokens) break;
      float2 pairs[kBatch];
      float own_units[kBatch];
#pragma unroll
      for (int i = first; i < first + kBatch; ++i) {
        const int token = offset(i).token;
        pairs[i - first] = {sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2]};
        own_units[i - first] =
            __shfl_sync(0xffffffff, units[token / kWarp], token % kWarp + lane_id() % 4 * 2);
      }
      emit_in_units(corner.token + tokens, p_.segment, p_.out, pairs, own_units, origin,
                    [&](int i) { return offset(first + i); });
    }
  }

  const Problem& p_;
  const int strip_;
  Cursor slabs_, tokens_;
};

__global__ void __launch_bounds__(kThreads, 1) experts_kernel(const __grid_constant__ Problem p) {
  rings().init();
  __syncthreads();
  begin_kernel();

  const int warp = uniform_warp_id();
  if (warp >= kStrips) {
    shrink_registers<32>();
    Producer producer(p);
    for_each_job(
        p, [&](const Bundle& bundle, int strip) GPU_INLINE_LAMBDA { producer.run(bundle, strip); });
    commit_copies();
    await_copies<0>();
  } else {
    grow_registers<112>();
    Consumer consumer(p, warp);
    for_each_job(
        p, [&](const Bundle& bundle, int strip) GPU_INLINE_LAMBDA { consumer.run(bundle, strip); });
  }
}

// Divides shared memory so that both rings reach about equally far ahead. Returns its size.
int size_rings(Problem& p) {
  constexpr int kRoom = kHopperSharedBytes - sizeof(Rings);
  const int slab_bytes = kStrips * p.slab_bytes;
  p.slab_stages =
      std::clamp((kRoom + p.slab_tiles * p.box_bytes) / (slab_bytes + p.slab_tiles * p.box_bytes),
                 2, kMaxStages / p.slab_tiles);
  p.token_stages = std::min((kRoom - p.slab_stages * slab_bytes) / p.box_bytes, kMaxStages);
  p.slabs_offset = sizeof(Rings) + p.token_stages * p.box_bytes;
  return p.slabs_offset + p.slab_stages * slab_bytes;
}

}  // namespace

void grouped_wgmma(Queue& queue, const Product& product, const Grouping& groups) {
  queue.note("linear/grouped-wgmma");
  for (const Segment& segment : product.segments) {
    Problem p{.x = product.x,
              .segment = segment,
              .out = product.out,
              .groups = groups,
              .bands = ceil_div(segment.strips(), kStrips),
              .box_bytes = groups.tokens * kPanelRowBytes};
    with_tile(segment.layout, [&](auto tag) {
      p.slab_tiles = decltype(tag)::Type::kSlabTiles;
      p.slab_bytes = decltype(tag)::Type::kSlabBytes;
    });
    const int shared_bytes = size_rings(p);
    const int blocks = std::min(p.groups.count * p.bands, queue.multiprocessors);
    queue.launch(experts_kernel, {dim3(blocks), kThreads, shared_bytes}, p);
  }
}

}  // namespace tessera::gpu
