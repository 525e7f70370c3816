// The product for 1 to 32 tokens: weights are dequantised in registers, into mma.sync's A operand.
//
// Work      One block for each kStrips strips, of any of the matrix's segments. Weights and
//           activations stream through a ring in shared memory; the warps share each stage's
//           columns, and their sums are added in a fixed order. The ring fills with weights while
//           the kernel before still runs.
// Numerics  f16 weights and activations, f32 sums.
// Roofline  Bound by memory. At 3 TB/s a Q4_K tile arrives every 44 cycles of a multiprocessor,
//           which can issue 176 instructions in that time; a tile takes about half of them.
#include <algorithm>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/mma.cuh"
#include "kernels/gpu/epilogue.cuh"
#include "kernels/gpu/tiles.cuh"

namespace tessera::gpu {
namespace {

constexpr int kMaxStages = 4;

struct Skinny {
  HalfRows x;
  Output out;
  Segment segments[kLaunchSegments];
  int end_block[kLaunchSegments];
  int stages[kLaunchSegments];
};

template <int kTokens_, int kStrips_, int kWarps_, int kWarpTiles_>
struct Shape {
  static constexpr int kTokenTiles = kTokens_ / 8;
  static constexpr int kStrips = kStrips_;
  static constexpr int kWarps = kWarps_;
  static constexpr int kWarpTiles = kWarpTiles_;  // Of each strip, in one stage.
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kStageTiles = kWarps * kWarpTiles;
  static constexpr int kTokenChunks = kStageTiles * kTileCols / 8;
  static constexpr int kTokenBytes = (kTokenChunks + 1) * kChunkBytes;  // Odd, to spread banks.
  static constexpr int kSumsBytes = kThreads * kStrips * kTokenTiles * sizeof(float4);

  template <class Tile>
  static constexpr int strip_bytes(const Segment& segment) {
    return Tile::strip_bytes(segment, kStageTiles);
  }

  template <class Tile>
  static constexpr int stage_bytes(const Segment& segment, int tokens) {
    return kStrips * strip_bytes<Tile>(segment) + tokens * kTokenBytes;
  }
};

template <class S>
using LaneSums = float[S::kStrips][S::kTokenTiles][4];

template <class S, class Tile>
class Streamer {
 public:
  GPU_INLINE Streamer(const HalfRows& x, const Segment& segment, int first_strip)
      : x_(x),
        segment_(segment),
        weights_(segment.strip(first_strip)),
        values_(x.values + segment.input_tile(first_strip / (kPanelRows / kTileRows)) * kTileCols) {
  }

  GPU_INLINE void run(int stages, LaneSums<S>& sums) const {
    const int rounds = ceil_div(segment_.col_tiles, S::kStageTiles);
    for (int round = 0; round < stages; ++round) copy_weights(round, round);
    start_next_kernel();
    await_inputs();
    for (int round = 0; round < stages; ++round) copy_tokens(round, round);

    int previous = 0;
    for (int round = 0, slot = 0; round < rounds; ++round) {
      stages == 2 ? await_copies<0>() : stages == 3 ? await_copies<1>() : await_copies<2>();
      __syncthreads();
      if (round > 0) {
        if (round - 1 + stages < rounds) copy_weights(round - 1 + stages, previous);
        copy_tokens(round - 1 + stages, previous);
      }
      multiply(round, slot, sums);
      previous = slot;
      slot = slot + 1 == stages ? 0 : slot + 1;
    }
  }

 private:
  static constexpr int kMostBytes = S::kStageTiles / Tile::kSlabTiles * Tile::kMostSlabBytes;

  // Of one strip, in one stage.
  GPU_INLINE int strip_bytes() const { return S::template strip_bytes<Tile>(segment_); }
  GPU_INLINE uint8_t* stage(int slot) const {
    return dynamic_shared() + slot * S::template stage_bytes<Tile>(segment_, x_.rows);
  }
  GPU_INLINE uint8_t* tokens(int slot) const { return stage(slot) + S::kStrips * strip_bytes(); }

  GPU_INLINE void copy_weights(int round, int slot) const {
    const int own = threadIdx.x * kChunkBytes;
    const int left = min(segment_.strip_bytes - round * strip_bytes(), strip_bytes()) - own;
#pragma unroll
    for (int strip = 0; strip < S::kStrips; ++strip) {
      const uint8_t* from = weights_ + (strip * segment_.strip_bytes + round * strip_bytes() + own);
      uint8_t* to = stage(slot) + strip * strip_bytes() + own;
#pragma unroll
      for (int offset = 0; offset < kMostBytes; offset += S::kThreads * kChunkBytes)
        if (offset < left) copy_async(to + offset, from + offset);
    }
  }

  // Closes the round's group of copies.
  GPU_INLINE void copy_tokens(int round, int slot) const {
    const int chunk = threadIdx.x % S::kTokenChunks;
    const int col = (round * S::kTokenChunks + chunk) * 8;
    if (col < segment_.col_tiles * kTileCols) {
#pragma unroll(S::kTokenTiles == 1 ? 1 : 4)
      for (int token = threadIdx.x / S::kTokenChunks; token < x_.rows;
           token += S::kThreads / S::kTokenChunks)
        copy_async(tokens(slot) + token * S::kTokenBytes + chunk * kChunkBytes,
                   values_ + (token * x_.stride + col));
    }
    commit_copies();
  }

  GPU_INLINE void multiply(int round, int slot, LaneSums<S>& sums) const {
#pragma unroll
    for (int n = 0; n < S::kWarpTiles; ++n) {
      const int index = warp_id() * S::kWarpTiles + n;
      if (round * S::kStageTiles + index >= segment_.col_tiles) break;
      Tile tiles[S::kStrips];
#pragma unroll
      for (int i = 0; i < S::kStrips; ++i)
        tiles[i].read(segment_, stage(slot) + i * strip_bytes(), index, lane_id());
#pragma unroll
      for (int step = 0; step < kTileSteps; step += 2) {
        uint4 b[S::kTokenTiles];
#pragma unroll
        for (int j = 0; j < S::kTokenTiles; ++j) {
          const int token = min(8 * j + lane_id() % 8, x_.rows - 1);
          b[j] = load_matrices(tokens(slot) + token * S::kTokenBytes +
                               (8 * index + 2 * step + lane_id() / 8) * kChunkBytes);
        }
#pragma unroll
        for (int i = 0; i < S::kStrips; ++i) {
          const auto first = bits_as<uint4>(weight_fragment(tiles[i], step, segment_));
          const auto second = bits_as<uint4>(weight_fragment(tiles[i], step + 1, segment_));
#pragma unroll
          for (int j = 0; j < S::kTokenTiles; ++j) mma_m16n8k16(sums[i][j], first, b[j].x, b[j].y);
#pragma unroll
          for (int j = 0; j < S::kTokenTiles; ++j) mma_m16n8k16(sums[i][j], second, b[j].z, b[j].w);
        }
      }
    }
  }

  const HalfRows& x_;
  const Segment& segment_;
  const uint8_t* weights_;
  const uint16_t* values_;
};

template <class S>
GPU_INLINE void finish(const Skinny& job, const Segment& segment, int first_strip,
                       const LaneSums<S>& sums) {
  constexpr int kItems = S::kStrips * S::kTokenTiles * kWarp;
  auto* shares = reinterpret_cast<float4*>(dynamic_shared());
  __syncthreads();
#pragma unroll
  for (int n = 0; n < S::kStrips * S::kTokenTiles; ++n)
    shares[warp_id() * kItems + n * kWarp + lane_id()] =
        bits_as<float4>(sums[n / S::kTokenTiles][n % S::kTokenTiles]);
  __syncthreads();
  for (int item = threadIdx.x; item < kItems; item += S::kThreads) {
    float2 totals[2] = {};
#pragma unroll
    for (int warp = 0; warp < S::kWarps; ++warp) {
      const float4 share = shares[warp * kItems + item];
      totals[0] = {totals[0].x + share.x, totals[0].y + share.z};
      totals[1] = {totals[1].x + share.y, totals[1].y + share.w};
    }
    const int token = item / kWarp % S::kTokenTiles * 8 + lane_id() % 4 * 2;
    const int row = (first_strip + item / kWarp / S::kTokenTiles) * kTileRows + lane_id() / 4 * 2;
    emit(job.x, segment, job.out, totals, {token, row}, [](int i) { return Place{i, 0}; });
  }
}

template <class S, int kBlocks>
__global__ void __launch_bounds__(S::kThreads, kBlocks)
    skinny_kernel(const __grid_constant__ Skinny job) {
  const int block = blockIdx.x;
  const int part = (block >= job.end_block[0]) + (block >= job.end_block[1]);
  const Segment& segment = job.segments[part];
  const int first_strip = (block - (part > 0 ? job.end_block[part - 1] : 0)) * S::kStrips;
  LaneSums<S> sums = {};
  with_tile(segment.layout, [&](auto tag) {
    Streamer<S, typename decltype(tag)::Type>(job.x, segment, first_strip)
        .run(job.stages[part], sums);
  });
  finish<S>(job, segment, first_strip, sums);
}

// `budget` is the shared memory to aim for; a block takes more only to have two stages.
template <class S, int kBlocks>
void launch(Queue& queue, const Product& product, int budget) {
  const std::span<const Segment> segments = product.segments;
  Skinny job{.x = product.x, .out = product.out};
  int blocks = 0;
  int shared_bytes = S::kSumsBytes;
  for (size_t part = 0; part < kLaunchSegments; ++part) {
    if (part < segments.size()) {
      const int stage_bytes = with_tile(segments[part].layout, [&](auto tag) {
        return S::template stage_bytes<typename decltype(tag)::Type>(segments[part],
                                                                     product.x.rows);
      });
      job.segments[part] = segments[part];
      job.stages[part] =
          std::clamp(std::min(budget, queue.shared_bytes) / stage_bytes, 2, kMaxStages);
      shared_bytes = std::max(shared_bytes, job.stages[part] * stage_bytes);
      blocks += segments[part].strips() / S::kStrips;
    }
    job.end_block[part] = blocks;
  }
  queue.launch(skinny_kernel<S, kBlocks>, {dim3(blocks), S::kThreads, shared_bytes}, job);
}

}  // namespace

void linear_skinny(Queue& queue, const Product& product) {
  if (try_linear_stream(queue, product)) return;
  queue.note("linear/skinny");
  normalise_source(queue, product);
  if (product.x.rows <= 8)
    launch<Shape<8, 1, 8, 2>, 4>(queue, product, 55 << 10);
  else if (product.x.rows <= 16)
    launch<Shape<16, 2, 8, 1>, 2>(queue, product, 110 << 10);
  else
    launch<Shape<32, 2, 4, 1>, 3>(queue, product, 74 << 10);
}

}  // namespace tessera::gpu
