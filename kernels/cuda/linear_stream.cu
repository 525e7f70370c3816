// The product for 1 to 4 tokens, which is most of a decode step.
//
// Work      One block on each multiprocessor takes some consecutive strips, and keeps the tokens in
//           shared memory, normalising them itself if asked. Each warp streams its own run of slabs
//           through its own ring, with no barrier, into mma.sync's A operand. Two blocks fit side
//           by side, so the next kernel fills its rings while this one works.
// Numerics  f16 weights and activations, f32 sums; the warps' sums are added in a fixed order.
// Roofline  Bound by memory. At 3 TB/s a Q4_K tile arrives every 44 cycles of a multiprocessor,
//           which can issue 176 instructions in that time; a tile takes about 75.
#include <algorithm>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/mma.cuh"
#include "kernels/gpu/epilogue.cuh"
#include "kernels/gpu/norm.cuh"
#include "kernels/gpu/rowwise.h"
#include "kernels/gpu/tiles.cuh"

namespace tessera::gpu {
namespace {

constexpr int kMaxWarps = 16;
constexpr int kMaxStages = 3;
constexpr int kMostSums = 96;  // Strips x tokens in a block.
constexpr int kLineBytes = 128;

struct Part {
  Segment segment;
  int first_block;
  int strip_slabs;
  int warp_slabs;
  int stages;
};

struct Problem {
  HalfRows x;
  Output out;
  Tensor source;
  Norm norm;
  Part parts[kLaunchSegments];
  int block_strips;
  int prefetch_bytes;
  // Shared memory: units, tokens, sums, rings.
  int token_bytes, sums_offset, rings_offset;
};

constexpr int kUnitsBytes = kStreamTokens * sizeof(float);

GPU_INLINE float* units() { return reinterpret_cast<float*>(dynamic_shared()); }
GPU_INLINE uint8_t* token_row(const Problem& p, int token) {
  return dynamic_shared() + kUnitsBytes + token * p.token_bytes;
}

// A warp's sums over its part of a strip, by token and pair of rows. Both numbers only ever rise
// together, so their sum names the part.
GPU_INLINE float2* partial_sums(const Problem& p, int warp, int strip, int token) {
  return reinterpret_cast<float2*>(dynamic_shared() + p.sums_offset) +
         ((warp + strip) * p.x.rows + token) * (kTileRows / 2);
}

// Waits for the kernel before, and ends with a barrier.
GPU_INLINE void stage_tokens(const Problem& p) {
  if (p.source.data != nullptr) {
    for (int token = 0; token < p.x.rows; ++token) {
      RowNorm norm(p.norm, p.source.cols);
      await_inputs();
      units()[token] = norm.apply(p.source.data + token * p.source.cols,
                                  reinterpret_cast<uint16_t*>(token_row(p, token)), p.x.stride);
      __syncthreads();
    }
    return;
  }
  await_inputs();
  const float unit = threadIdx.x < p.x.rows ? p.x.units[threadIdx.x] : 0;
  for (int token = 0; token < p.x.rows; ++token)
    for (int chunk = threadIdx.x; chunk < p.x.stride / 8; chunk += blockDim.x)
      copy_async(token_row(p, token) + chunk * kChunkBytes, p.x.row(token) + 8 * chunk);
  commit_copies();
  if (threadIdx.x < p.x.rows) units()[threadIdx.x] = unit;
  await_copies<0>();
  __syncthreads();
}

// One warp's run of slabs. Strips follow each other in memory, so the run is one range of bytes.
template <class Tile>
class Run {
 public:
  GPU_INLINE Run(const Problem& p, const Part& part, int first_strip, int strips)
      : p_(p),
        part_(part),
        ring_(dynamic_shared() + p.rings_offset + warp_id() * part.stages * Tile::kSlabBytes) {
    const int first = warp_id() * part.warp_slabs;
    count_ = min(part.warp_slabs, strips * part.strip_slabs - first);
    strip_ = first / part.strip_slabs;
    slab_ = first - strip_ * part.strip_slabs;
    next_ = part.segment.strip(first_strip + strip_) + slab_ * Tile::kSlabBytes +
            lane_id() * kChunkBytes;
    strip_left_ = part.segment.strip_bytes - slab_ * Tile::kSlabBytes;
  }

  GPU_INLINE void start() {
#pragma unroll 1
    for (int slot = 0; slot < part_.stages; ++slot) copy(slot, slot);
    const int ahead = min(p_.prefetch_bytes, (count_ - part_.stages - 1) * Tile::kSlabBytes);
    for (int offset = lane_id() * kLineBytes; offset < ahead; offset += kWarp * kLineBytes)
      prefetch(next_ - lane_id() * kChunkBytes + offset);
  }

  GPU_INLINE void finish() {
    const uint8_t* tokens =
        token_row(p_, min(lane_id() % 8, p_.x.rows - 1)) + lane_id() / 8 * kChunkBytes;
    float sums[2][4] = {};
#pragma unroll 1
    for (int index = 0, slot = 0; index < count_; ++index) {
      part_.stages == 1   ? await_copies<0>()
      : part_.stages == 2 ? await_copies<1>()
                          : await_copies<2>();
      __syncwarp();
      // Once in registers, the slab makes room for another.
      Tile tiles[Tile::kSlabTiles];
#pragma unroll
      for (int i = 0; i < Tile::kSlabTiles; ++i)
        tiles[i].read(ring_ + slot * Tile::kSlabBytes, i, lane_id());
      __syncwarp();
      copy(index + part_.stages, slot);
      slot = slot + 1 == part_.stages ? 0 : slot + 1;

      multiply(tiles, tokens + slab_ * Tile::kSlabTiles * kTileCols * 2, sums);
      if (++slab_ == part_.strip_slabs || index + 1 == count_) end_strip(sums);
    }
  }

 private:
  // Only a strip's last slab can be short, and only in a layout without shared factors.
  static constexpr bool kWholeSlabs =
      Tile::kSlabTiles == 1 || Tile::kSlabBytes > Tile::kSlabTiles* Tile::kTileBytes;

  GPU_INLINE void copy(int index, int slot) {
    if (index < count_) {
      const int bytes = kWholeSlabs ? Tile::kSlabBytes : min(strip_left_, Tile::kSlabBytes);
      uint8_t* to = ring_ + slot * Tile::kSlabBytes + lane_id() * kChunkBytes;
#pragma unroll
      for (int offset = 0; offset < Tile::kSlabBytes; offset += kWarp * kChunkBytes)
        if (offset + lane_id() * kChunkBytes < bytes) copy_async(to + offset, next_ + offset);
      next_ += bytes;
      strip_left_ = strip_left_ == bytes ? part_.segment.strip_bytes : strip_left_ - bytes;
    }
    commit_copies();
  }

  GPU_INLINE void multiply(const Tile (&tiles)[Tile::kSlabTiles], const uint8_t* tokens,
                           float (&sums)[2][4]) const {
#pragma unroll
    for (int i = 0; i < Tile::kSlabTiles; ++i) {
      if (!kWholeSlabs && i > 0 && slab_ * Tile::kSlabTiles + i >= part_.segment.col_tiles) break;
#pragma unroll
      for (int step = 0; step < kTileSteps; step += 2) {
        const uint4 b = load_matrices(tokens + (i * kTileCols + step * kStepCols) * 2);
        mma_m16n8k16(sums[0], bits_as<uint4>(weight_fragment(tiles[i], step, part_.segment)), b.x,
                     b.y);
        mma_m16n8k16(sums[1], bits_as<uint4>(weight_fragment(tiles[i], step + 1, part_.segment)),
                     b.z, b.w);
      }
    }
  }

  GPU_INLINE void end_strip(float (&sums)[2][4]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = lane_id() % 4 * 2 + i;
      if (token < p_.x.rows)
        partial_sums(p_, warp_id(), strip_, token)[lane_id() / 4] = {
            sums[0][i] + sums[1][i], sums[0][i + 2] + sums[1][i + 2]};
      sums[0][i] = sums[1][i] = sums[0][i + 2] = sums[1][i + 2] = 0;
    }
    slab_ = 0;
    ++strip_;
  }

  const Problem& p_;
  const Part& part_;
  uint8_t* ring_;
  int count_;
  int strip_, slab_;     // Of the slab to multiply next.
  const uint8_t* next_;  // To copy.
  int strip_left_;
};

__global__ void __launch_bounds__(kMaxWarps* kWarp, 2)
    stream_kernel(const __grid_constant__ Problem p) {
  const int block = blockIdx.x;
  const Part& part = p.parts[(block >= p.parts[1].first_block) + (block >= p.parts[2].first_block)];
  const int first_strip = (block - part.first_block) * p.block_strips;
  const int strips = min(p.block_strips, part.segment.strips() - first_strip);
  with_tile(part.segment.layout, [&](auto tag) GPU_INLINE_LAMBDA {
    Run<typename decltype(tag)::Type> run(p, part, first_strip, strips);
    run.start();
    start_next_kernel();
    stage_tokens(p);
    run.finish();
  });

  // One thread for each pair of rows and token.
  constexpr int kPairs = kTileRows / 2;
  __syncthreads();
  for (int item = threadIdx.x; item < strips * p.x.rows * kPairs; item += blockDim.x) {
    const int strip = item / kPairs / p.x.rows;
    const int token = item / kPairs - strip * p.x.rows;
    float2 sum[] = {{0, 0}};
    for (int warp = strip * part.strip_slabs / part.warp_slabs;
         warp * part.warp_slabs < (strip + 1) * part.strip_slabs; ++warp) {
      const float2 share = partial_sums(p, warp, strip, token)[item % kPairs];
      sum[0] = {sum[0].x + share.x, sum[0].y + share.y};
    }
    const float unit[] = {units()[token]};
    emit_in_units(p.x.rows, part.segment, p.out, sum, unit,
                  {token, (first_strip + strip) * kTileRows + item % kPairs * 2},
                  [](int) { return Place{0, 0}; });
  }
}

// The fewest strips for each block that leave no more blocks than multiprocessors.
int strips_per_block(const Queue& queue, const Product& product) {
  for (int strips = 1;; ++strips) {
    int blocks = 0;
    for (const Segment& segment : product.segments) blocks += ceil_div(segment.strips(), strips);
    if (blocks <= queue.multiprocessors || strips == kMostSums / product.x.rows) return strips;
  }
}

}  // namespace

bool try_linear_stream(Queue& queue, const Product& product) {
  const HalfRows& x = product.x;
  if (x.rows > kStreamTokens) return false;
  const int warps = 12;
  Problem p{.x = x,
            .out = product.out,
            .block_strips = strips_per_block(queue, product),
            .prefetch_bytes = 0};
  p.token_bytes = 2 * x.stride + kChunkBytes;  // An odd number of chunks, to spread the banks.
  p.sums_offset = kUnitsBytes + x.rows * p.token_bytes;
  p.rings_offset = round_up<int>(
      p.sums_offset + (warps + p.block_strips) * x.rows * kTileRows * sizeof(float), kLineBytes);

  const int most_bytes = queue.shared_bytes - 1024;  // Less the static part.
  const int budget = queue.overlap ? 111 << 10 : most_bytes;
  int blocks = 0;
  int shared_bytes = 0;
  for (size_t i = 0; i < kLaunchSegments; ++i) {
    Part& part = p.parts[i];
    part.first_block = blocks;
    if (i >= product.segments.size()) continue;
    part.segment = product.segments[i];
    with_tile(part.segment.layout, [&](auto tag) {
      using Tile = typename decltype(tag)::Type;
      part.strip_slabs = ceil_div(part.segment.col_tiles, Tile::kSlabTiles);
      part.warp_slabs = ceil_div(p.block_strips * part.strip_slabs, warps);
      part.stages = std::clamp((budget - p.rings_offset) / (warps * Tile::kSlabBytes), 1,
                               std::min(kMaxStages, part.warp_slabs));
      shared_bytes =
          std::max(shared_bytes, p.rings_offset + part.stages * warps * Tile::kSlabBytes);
    });
    blocks += ceil_div(part.segment.strips(), p.block_strips);
  }
  if (shared_bytes > most_bytes) return false;

  // Every block repeats a fused norm, row after row.
  if (x.rows <= 2) {
    p.source = product.source;
    p.norm = product.norm;
  } else {
    normalise_source(queue, product);
  }
  queue.note("linear/stream");
  queue.launch(stream_kernel, {dim3(blocks), warps * kWarp, shared_bytes}, p);
  return true;
}

}  // namespace tessera::gpu
