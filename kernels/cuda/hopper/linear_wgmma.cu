// The product for many tokens on Hopper: weights are dequantised in registers, into wgmma's A.
//
// Work      One persistent block on each multiprocessor takes jobs of 128 rows x kTokens tokens,
//           over all columns or, when there are too few jobs, over a range of them. A producer warp
//           keeps two rings full: packed slabs, and activations by TMA. Each of two warpgroups
//           dequantises its next 64 x 64 weights while the previous ones are multiplied.
// Numerics  f16 weights and activations, f32 sums; ranges of columns are added in a fixed order.
// Roofline  At 256 tokens a tile keeps the tensor cores busy for 512 cycles and takes a warp about
//           80 instructions to dequantise: the bound is the f16 rate, as with unquantised weights.
#include <algorithm>

#include "kernels/cuda/hopper/tma.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/gpu/epilogue.cuh"
#include "kernels/gpu/kernel_set.h"
#include "kernels/gpu/tiles.cuh"

namespace tessera::gpu {
namespace {

constexpr int kStrips = kPanelRows / kTileRows;  // One for each consumer warp.
constexpr int kThreads = 3 * kWarpgroup;
constexpr int kSplitTiles = 4;  // Ranges of columns start on a slab.

struct Problem {
  CUtensorMap tokens;
  HalfRows x;
  Segment segment;
  Output out;
  float* partial;
  int token_blocks;
  int splits;
  int split_tiles;
  // The kernel before this one has the same inputs and has seen them ready: run beside it.
  bool follower;
};

struct Job {
  int token, panel, split;
  int begin, end;  // Tiles.
};

template <class Tile, int kTokens>
struct Shared {
  static constexpr int kTokenBytes = kTokens * kPanelRowBytes;
  static constexpr int kSlabsBytes = kStrips * Tile::kSlabBytes;
  static constexpr int kRoom = kHopperSharedBytes - 1024;
  // The rings reach about equally far ahead.
  static constexpr int kSlabStages =
      std::clamp(kRoom / (kSlabsBytes + Tile::kSlabTiles * kTokenBytes), 2, 6);
  static constexpr int kTokenStages =
      std::min((kRoom - kSlabStages * kSlabsBytes) / kTokenBytes, 24);

  uint8_t tokens[kTokenStages][kTokenBytes];
  uint8_t slabs[kSlabStages][kStrips][Tile::kSlabBytes];
  Ring<kTokenStages> token_ring;
  Ring<kSlabStages> slab_ring;

  using TokenCursor = typename Ring<kTokenStages>::Cursor;
  using SlabCursor = typename Ring<kSlabStages>::Cursor;
};

// Blocks that run together share their weights.
template <int kTokens, class Visit>
GPU_INLINE void for_each_job(const Problem& p, Visit visit) {
  const int panels = p.segment.panels();
  for (int index = blockIdx.x; index < p.token_blocks * panels * p.splits; index += gridDim.x) {
    const int split = index / p.token_blocks / panels;
    visit(Job{.token = index % p.token_blocks * kTokens,
              .panel = index / p.token_blocks % panels,
              .split = split,
              .begin = split * p.split_tiles,
              .end = min((split + 1) * p.split_tiles, p.segment.col_tiles)});
  }
}

template <class Tile, int kTokens>
GPU_INLINE void produce_slabs(const Problem& p, Shared<Tile, kTokens>& shared) {
  typename Shared<Tile, kTokens>::SlabCursor at;
  for_each_job<kTokens>(p, [&](const Job& job) {
    for (int tile = job.begin; tile < job.end; tile += Tile::kSlabTiles, at.advance()) {
      const int offset = Tile::slab_offset(tile);
      const int bytes = min(p.segment.strip_bytes - offset, Tile::kSlabBytes);
      Barrier& full = shared.slab_ring.acquire(at);
      full.arrive_expecting(kStrips * bytes);
#pragma unroll 1
      for (int strip = 0; strip < kStrips; ++strip)
        copy_bulk(shared.slabs[at.slot][strip],
                  p.segment.strip(job.panel * kStrips + strip) + offset, bytes, full);
    }
  });
}

template <class Tile, int kTokens>
GPU_INLINE void produce_tokens(const Problem& p, Shared<Tile, kTokens>& shared) {
  typename Shared<Tile, kTokens>::TokenCursor at;
  for_each_job<kTokens>(p, [&](const Job& job) {
    for (int tile = job.begin; tile < job.end; ++tile, at.advance()) {
      Barrier& full = shared.token_ring.acquire(at);
      full.arrive_expecting(shared.kTokenBytes);
      copy_box(shared.tokens[at.slot], p.tokens, job.token, tile * kTileCols, full);
    }
  });
}

template <class Tile, int kTokens>
class Consumer {
 public:
  GPU_INLINE Consumer(const Problem& p, Shared<Tile, kTokens>& shared, int strip)
      : p_(p), shared_(shared), strip_(strip) {}

  GPU_INLINE void run(const Job& job) {
    float sums[kTokens / 2];
    uint4 even[kTileSteps], odd[kTileSteps];
    dequantise(job, job.begin, even);
    for (int tile = job.begin;; tile += 2) {
      multiply(job, tile, even, sums);
      if (tile + 1 == job.end) break;
      dequantise(job, tile + 1, odd);
      multiply(job, tile + 1, odd, sums);
      if (tile + 2 == job.end) break;
      dequantise(job, tile + 2, even);
    }
    await_products<0>();
    pin(sums);
    shared_.token_ring.release(multiplying_);
    finish(job, sums);
  }

 private:
  GPU_INLINE void dequantise(const Job& job, int index, uint4 (&fragments)[kTileSteps]) {
    const int within = index % static_cast<unsigned>(Tile::kSlabTiles);
    if (within == 0) shared_.slab_ring.await(slabs_);
    Tile tile;
    tile.read(shared_.slabs[slabs_.slot][strip_], within, lane_id());
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step)
      fragments[step] = bits_as<uint4>(weight_fragment(tile, step, p_.segment));
    pin(fragments);
    if (within == Tile::kSlabTiles - 1 || index + 1 == job.end) {
      shared_.slab_ring.release(slabs_.slot);
      slabs_.advance();
    }
  }

  // Returns once the tile before is done, which frees its fragments and its activations.
  GPU_INLINE void multiply(const Job& job, int index, const uint4 (&fragments)[kTileSteps],
                           float (&sums)[kTokens / 2]) {
    shared_.token_ring.await(tokens_);
    const Descriptor tokens = Descriptor::of(shared_.tokens[tokens_.slot]);
    begin_products();
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step)
      wgmma(sums, fragments[step], tokens + step * kStepCols * 2, step > 0 || index > job.begin);
    commit_products();
    await_products<1>();
    if (index > job.begin) shared_.token_ring.release(multiplying_);
    multiplying_ = tokens_.slot;
    tokens_.advance();
  }

  GPU_INLINE void finish(const Job& job, const float (&sums)[kTokens / 2]) const {
    constexpr int kBatch = kTokens / 4 < 16 ? kTokens / 4 : 16;
    const int row = job.panel * kPanelRows + strip_ * kTileRows + lane_id() / 4 * 2;
    const auto token = [&](int i) { return job.token + i / 2 * 8 + lane_id() % 4 * 2 + i % 2; };
    const auto pair = [&](int i) {
      return float2{sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2]};
    };
    if (kTokens < 256 && p_.splits > 1) {
      const int rows = p_.segment.panels() * kPanelRows;
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i)
        if (token(i) < p_.x.rows)
          store(p_.partial + ((job.split * p_.x.rows + token(i)) * rows + row), pair(i));
      return;
    }
#pragma unroll
    for (int first = 0; first < kTokens / 4; first += kBatch) {
      float2 pairs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) pairs[i] = pair(first + i);
      emit(p_.x, p_.segment, p_.out, pairs, [&](int i) { return Place{token(first + i), row}; });
    }
  }

  const Problem& p_;
  Shared<Tile, kTokens>& shared_;
  const int strip_;
  typename Shared<Tile, kTokens>::SlabCursor slabs_;
  typename Shared<Tile, kTokens>::TokenCursor tokens_;
  int multiplying_ = 0;
};

template <class Tile, int kTokens>
__global__ void __launch_bounds__(kThreads, 1) wgmma_kernel(const __grid_constant__ Problem p) {
  auto& shared = *reinterpret_cast<Shared<Tile, kTokens>*>(aligned_shared());
  if (threadIdx.x == 0) {
    shared.token_ring.init(kStrips);
    shared.slab_ring.init(kStrips);
    publish_shared();
  }
  __syncthreads();

  const int warp = uniform_warp_id();
  if (warp >= kStrips) {
    shrink_registers<40>();
    if (lane_id() != 0) return;
    if (warp == kStrips) {
      produce_slabs(p, shared);
    } else if (warp == kStrips + 1) {
      if (!p.follower) await_inputs();
      start_next_kernel();
      produce_tokens(p, shared);
      await_inputs();
    }
  } else {
    grow_registers<232>();
    if (!p.follower) await_inputs();
    start_next_kernel();
    Consumer<Tile, kTokens> consumer(p, shared, warp);
    for_each_job<kTokens>(p, [&](const Job& job) { consumer.run(job); });
  }
}

struct Tiling {
  int tokens;
  int splits;
};

// The cheapest tiling by a rough count of cycles.
Tiling choose_tiling(const Queue& queue, int tokens, int panels, int col_tiles) {
  constexpr int kDequantiseCycles = 400;  // Below this, narrower jobs are no faster.
  constexpr int kJobCycles = 1000, kCyclesPerToken = 16, kSplitCycles = 5000;
  Tiling best{};
  int64_t least = INT64_MAX;
  for (const int width : {32, 64, 128, 256}) {
    for (const int splits : {1, 2, 3, 4, 6, 8}) {
      const size_t partial_bytes = sizeof(float) * splits * tokens * panels * kPanelRows;
      const int tiles = round_up(ceil_div(col_tiles, splits), splits > 1 ? kSplitTiles : 1);
      if (splits > 1 &&
          (width == 256 || partial_bytes > kLeastScratchBytes || tiles * (splits - 1) >= col_tiles))
        continue;
      const int waves = ceil_div(ceil_div(tokens, width) * panels * splits, queue.multiprocessors);
      const int job = tiles * std::max(4 * width + 40, kDequantiseCycles) + kJobCycles +
                      kCyclesPerToken * width;
      const int64_t cycles =
          int64_t{waves} * job + (splits > 1 ? kSplitCycles + partial_bytes / 1500 : 0);
      if (cycles < least) least = cycles, best = {width, splits};
    }
  }
  return best;
}

template <int kTokens>
void launch(Queue& queue, const Problem& p) {
  const int jobs = p.token_blocks * p.segment.panels() * p.splits;
  with_tile(p.segment.layout, [&](auto tag) {
    using Tile = typename decltype(tag)::Type;
    static_assert(sizeof(Shared<Tile, kTokens>) <= kHopperSharedBytes);
    queue.launch(
        wgmma_kernel<Tile, kTokens>,
        {dim3(std::min(jobs, queue.multiprocessors)), kThreads, sizeof(Shared<Tile, kTokens>)}, p);
  });
}

}  // namespace

void linear_wgmma(Queue& queue, const Product& product) {
  queue.note("linear/wgmma");
  const HalfRows& x = product.x;
  int panels = 0;
  for (const Segment& segment : product.segments) panels += segment.panels();
  const int col_tiles = x.stride / kTileCols;
  const auto [width, splits] = choose_tiling(queue, x.rows, panels, col_tiles);

  Problem p{.tokens = map_halves(x.values, x.rows, x.stride, width),
            .x = x,
            .out = product.out,
            .partial = static_cast<float*>(queue.scratch),
            .token_blocks = ceil_div(x.rows, width),
            .splits = splits,
            .split_tiles = round_up(ceil_div(col_tiles, splits), kSplitTiles)};
  const auto partial_floats = [&](const Segment& s) {
    return static_cast<size_t>(splits) * x.rows * s.panels() * kPanelRows;
  };
  for (const Segment& segment : product.segments) {
    p.segment = segment;
    (width == 32    ? launch<32>
     : width == 64  ? launch<64>
     : width == 128 ? launch<128>
                    : launch<256>)(queue, p);
    p.follower = true;
    if (splits > 1) p.partial += partial_floats(segment);
  }
  if (splits == 1) return;
  const auto* partial = static_cast<const float*>(queue.scratch);
  for (const Segment& segment : product.segments) {
    finish_splits(queue, product, segment, partial, splits);
    partial += partial_floats(segment);
  }
}

}  // namespace tessera::gpu
