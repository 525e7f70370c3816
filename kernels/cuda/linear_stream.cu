// The product for one token, which is most of a lone decode step.
//
// Work      One block on each multiprocessor keeps the token in shared memory, normalising it
//           itself if asked. Blocks take strips in turn and warps take slabs in turn, each through
//           its own ring with no barrier. The rings fill before the kernel waits for its input.
//           The grid's y is the block of a diagonal matrix, so each keeps only its own columns.
// Method    Nothing is dequantised. One token would leave seven of mma.sync's eight columns idle,
//           so each column takes one group of the slab, and zeros elsewhere. The raw codes then
//           give every group's sum apart, and each lane scales four of them.
// Numerics  Exact codes, f16 activations and scales, f32 sums, added in a fixed order.
// Roofline  Bound by memory. At 3 TB/s a Q4_K tile arrives every 44 cycles of a multiprocessor,
//           which can issue 176 instructions in that time; a tile takes about 60.
#include <algorithm>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/raw_sums.cuh"
#include "kernels/gpu/epilogue.cuh"
#include "kernels/gpu/norm.cuh"
#include "kernels/gpu/tiles.cuh"

namespace tessera::gpu {
namespace {

constexpr int kWarps = 16;
constexpr int kMaxStages = 2;  // More would only delay the token, whose loads queue behind them.
constexpr int kPairs = kTileRows / 2;
constexpr int kGroupBytes = 2 * kGroupSize;

struct Part {
  Segment segment;
  int first_block, blocks;
  int strips;  // For each y of the grid.
  int slab_bytes, strip_slabs;
  int stages;
};

struct Problem {
  HalfRows x;
  Output out;
  Normed source;
  Part parts[kLaunchSegments];
  int sums_offset, rings_offset;
};

// Shared memory: a chunk of zeros, the token, the warps' sums, their rings.
GPU_INLINE uint8_t* zeros() { return dynamic_shared(); }
GPU_INLINE uint8_t* token() { return dynamic_shared() + kChunkBytes; }

// The sums over a strip of the warp that starts it at `slab`. `turn` counts the block's strips.
GPU_INLINE float2* partial_sums(const Problem& p, int turn, int slab) {
  return reinterpret_cast<float2*>(dynamic_shared() + p.sums_offset) +
         (turn * kWarps + slab) * kPairs;
}

// Waits for the kernel before, and returns the token's unit.
GPU_INLINE float stage_token(const Problem& p, const Segment& segment) {
  if (threadIdx.x == 0) store(zeros(), uint4{});
  float unit;
  if (p.source.x.data != nullptr) {
    unit = normalise_row(p.source, 0, blockIdx.x == 0, reinterpret_cast<uint16_t*>(token()),
                         p.x.stride);
  } else {
    await_inputs();
    unit = p.x.units[0];
    const uint16_t* values =
        p.x.values + (segment.first_tile + blockIdx.y * segment.col_tiles) * kTileCols;
#pragma unroll 3
    for (int chunk = threadIdx.x; chunk < segment.col_tiles * kTileCols / 8;
         chunk += kWarps * kWarp)
      store(token() + chunk * kChunkBytes, load<uint4>(values + 8 * chunk));
  }
  __syncthreads();
  return unit;
}

// A warp's way through its block's slabs.
struct Position {
  int turn = 0;
  int slab = warp_id();

  // Returns whether the strip has changed.
  GPU_INLINE bool advance(const Part& part, int slabs = kWarps) {
    slab += slabs;
    if (slab < part.strip_slabs) return false;
#pragma unroll 1
    do {
      slab -= part.strip_slabs;
      ++turn;
    } while (slab >= part.strip_slabs);
    return true;
  }

  GPU_INLINE int ordinal(const Part& part) const {
    return blockIdx.x - part.first_block + turn * part.blocks;
  }
  GPU_INLINE int strip(const Part& part) const { return blockIdx.y * part.strips + ordinal(part); }
  GPU_INLINE bool inside(const Part& part) const { return ordinal(part) < part.strips; }
};

// One warp's ring of slabs.
class Feed {
 public:
  GPU_INLINE Feed(const Problem& p, const Part& part, Position first)
      : part_(part),
        ring_(dynamic_shared() + p.rings_offset + warp_id() * part.stages * part.slab_bytes),
        next_(first) {
#pragma unroll 1
    for (int slot = 0; slot < part.stages; ++slot) {
      if (next_.inside(part)) copy<kLargestSlabBytes>(slot);
      commit_copies();
    }
  }

  GPU_INLINE const uint8_t* front() const {
    part_.stages == 1 ? await_copies<0>() : await_copies<kMaxStages - 1>();
    __syncwarp();
    return ring_ + slot_ * part_.slab_bytes;
  }

  template <int kSlabBytes>
  GPU_INLINE void pop() {
    static_assert(kSlabBytes <= kLargestSlabBytes);
    __syncwarp();
    if (next_.inside(part_)) copy<kSlabBytes>(slot_);
    commit_copies();
    if (++slot_ == part_.stages) slot_ = 0;
  }

 private:
  static constexpr int kLargestSlabBytes = 4096;

  template <int kMostBytes>
  GPU_INLINE void copy(int slot) {
    const int start = next_.slab * part_.slab_bytes;
    const int bytes =
        min(part_.segment.strip_bytes - start, part_.slab_bytes) - lane_id() * kChunkBytes;
    const uint8_t* from =
        part_.segment.strip(next_.strip(part_)) + (start + lane_id() * kChunkBytes);
    uint8_t* to = ring_ + slot * part_.slab_bytes + lane_id() * kChunkBytes;
#pragma unroll
    for (int offset = 0; offset < kMostBytes; offset += kWarp * kChunkBytes)
      if (offset < bytes) copy_async(to + offset, from + offset);
    next_.advance(part_);
  }

  const Part& part_;
  uint8_t* ring_;
  Position next_;
  int slot_ = 0;
};

// Adds a lane's share of the front slab, which is slab `index` of its strip, to its two rows' sums.
template <class Tile>
GPU_INLINE void multiply_slab(Feed& feed, const Segment& segment, int index, float (&sums)[2]) {
  constexpr int kTiles = Tile::kSlabTiles;
  const int present = Tile::kSharesFactors || kTiles == 1
                          ? kTiles
                          : min(kTiles, segment.col_tiles - index * kTiles);
  const uint8_t* slab = feed.front();
  Tile tiles[kTiles];
#pragma unroll
  for (int i = 0; i < kTiles; ++i) tiles[i].read(segment, slab, i, lane_id());
  // Lane 4p + t gets the sums of columns 2t and 2t + 1, which are the groups of tile t.
  Tile own;
  own.read_scales(segment, slab, min(lane_id() % 4, present - 1), lane_id());
  feed.pop<Tile::kMostSlabBytes>();

  const int column = lane_id() % 8;
  const uint8_t* group =
      token() + (2 * kTiles * index + column) * kGroupBytes + lane_id() / 8 * kChunkBytes;
  RawSums raw;
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    if (i > 0 && i >= present) break;
#pragma unroll
    for (int step = 0; step < kTileSteps; step += 2) {
      const uint4 b = load_matrices(column == 2 * i + step / 2 ? group : zeros());
      mma_m16n8k16(raw.dots[0], bits_as<uint4>(tiles[i].raw_fragment(step, segment)), b.x, b.y);
      mma_m16n8k16(raw.dots[1], bits_as<uint4>(tiles[i].raw_fragment(step + 1, segment)), b.z, b.w);
      if constexpr (Tile::kQuantised) {
        mma_m16n8k16(raw.totals[0], RawSums::ones(), b.x, b.y);
        mma_m16n8k16(raw.totals[1], RawSums::ones(), b.z, b.w);
      }
    }
  }

  raw.add_scaled(own, sums);
}

// One thread for each pair of rows.
GPU_INLINE void finish(const Problem& p, const Part& part, float unit) {
#pragma unroll 1
  for (Position at{static_cast<int>(threadIdx.x / kPairs)}; at.inside(part);
       at.turn += kWarps * kWarp / kPairs) {
    float2 sum[] = {{0, 0}};
#pragma unroll
    for (int slab = 0; slab < kWarps; ++slab) {
      const float2 share = slab < part.strip_slabs
                               ? partial_sums(p, at.turn, slab)[threadIdx.x % kPairs]
                               : float2{0, 0};
      sum[0] = {sum[0].x + share.x, sum[0].y + share.y};
    }
    const int row = at.strip(part) * kTileRows + threadIdx.x % kPairs * 2;
    emit_in_units(1, part.segment, p.out, sum, {unit}, {0, row}, [](int) { return Place{0, 0}; });
  }
}

__global__ void __launch_bounds__(kWarps* kWarp, 1)
    stream_kernel(const __grid_constant__ Problem p) {
  const int block = blockIdx.x;
  const Part& part = p.parts[(block >= p.parts[1].first_block) + (block >= p.parts[2].first_block)];
  Position at;
  at.advance(part, 0);
  Feed feed(p, part, at);
  start_next_kernel();
  const float unit = stage_token(p, part.segment);

  with_tile(part.segment.layout, [&](auto tag) GPU_INLINE_LAMBDA {
#pragma unroll 1
    while (at.inside(part)) {
      float2* target = partial_sums(p, at.turn, at.slab) + lane_id() / 4;
      float sums[2] = {};
#pragma unroll 1
      do {
        multiply_slab<typename decltype(tag)::Type>(feed, part.segment, at.slab, sums);
      } while (!at.advance(part));
      const float2 pair{warp_reduce<4>(sums[0], Sum{}), warp_reduce<4>(sums[1], Sum{})};
      if (lane_id() % 4 == 0) *target = pair;
    }
  });
  __syncthreads();
  finish(p, part, unit);
}

// The fewest strips for each block that leave no more blocks than multiprocessors, up to `most`.
int strips_per_block(const Queue& queue, const Product& product, int most) {
  for (int waves = 1;; ++waves) {
    for (int strips = 1; strips <= most; ++strips) {
      int blocks = 0;
      for (const Segment& segment : product.segments)
        blocks += segment.blocks * ceil_div(segment.strips() / segment.blocks, strips);
      if (blocks <= waves * queue.multiprocessors) return strips;
    }
  }
}

}  // namespace

bool try_linear_stream(Queue& queue, const Product& product) {
  const HalfRows& x = product.x;
  if (x.rows > 1) return false;
  constexpr int kStripSumsBytes = kWarps * kPairs * sizeof(float2);
  const int most_bytes = queue.shared_bytes - 1024;  // Less the static part.
  const int block_strips = strips_per_block(queue, product, most_bytes / 3 / kStripSumsBytes);

  Problem p{.x = x, .out = product.out, .source = product.source};
  p.sums_offset = kChunkBytes + 2 * product.segments.front().col_tiles * kTileCols;
  p.rings_offset = round_up(p.sums_offset + block_strips * kStripSumsBytes, 128);

  int blocks = 0;
  // More than half, or two blocks could land on one multiprocessor and leave another idle.
  int shared_bytes = queue.shared_bytes / 2 + 1024;
  for (size_t i = 0; i < kLaunchSegments; ++i) {
    Part& part = p.parts[i];
    part.first_block = blocks;
    if (i >= product.segments.size()) continue;
    part.segment = product.segments[i];
    part.strips = part.segment.strips() / part.segment.blocks;
    part.blocks = ceil_div(part.strips, block_strips);
    with_tile(part.segment.layout, [&](auto tag) {
      part.slab_bytes = decltype(tag)::Type::slab_bytes(part.segment);
      part.strip_slabs = ceil_div(part.segment.col_tiles, decltype(tag)::Type::kSlabTiles);
    });
    const int stage_bytes = kWarps * part.slab_bytes;
    const int useful = std::min(kMaxStages, ceil_div(block_strips * part.strip_slabs, kWarps));
    part.stages = std::clamp((most_bytes - p.rings_offset) / stage_bytes, 1, useful);
    shared_bytes = std::max(shared_bytes, p.rings_offset + part.stages * stage_bytes);
    blocks += part.blocks;
  }
  if (shared_bytes > most_bytes) return false;
  queue.note("linear/stream");
  queue.launch(stream_kernel,
               {dim3(blocks, product.segments.front().blocks), kWarps * kWarp, shared_bytes}, p);
  return true;
}

}  // namespace tessera::gpu
