// The small-batch GEMM, for 2 to 32 tokens: weights are dequantised in registers, into mma.sync's A
// operand.
//
// Work      One block on each multiprocessor has an equal share of the strips, so it reads the
//           tokens once. Producer warps pass ranges of columns through a ring: some the weights,
//           from before the kernel has its input, and the others the tokens. Each strip has a
//           *team* of warps, which divide up its tiles.
//           The grid's y is the block of a diagonal matrix.
// Numerics  f16 weights and activations, f32 sums, added in a fixed order.
// Roofline  Bound by memory. At 3 TB/s a Q4_K tile arrives every 44 cycles of a multiprocessor,
//           and takes about 30 to dequantise. With two strips in a block, 16 tokens are twice the
//           weights' bytes, and then L2 is the limit.
#include <algorithm>

#include "kernels/arch/cuda/mma.cuh"
#include "kernels/arch/cuda/ring.cuh"
#include "kernels/device/cuda/kernels.h"
#include "kernels/gemm/cuda/block_shares.h"
#include "kernels/gemm/gpu/epilogue.cuh"
#include "kernels/quant/gpu/tiles.cuh"

namespace tessera::gpu {
namespace {

constexpr int kStages = 3;  // More would only delay the input, which queues behind them.
constexpr int kProducers = 4;
constexpr int kConsumers = 24;
constexpr int kThreads = (kProducers + kConsumers) * kWarp;
constexpr int kLargestTeam = 8;  // Unless a block has one strip. Larger ones take long to add up.
constexpr int kWarpTiles = 2;    // Tiles of each stage for a warp, if they fit.
constexpr int kTileRowBytes = 2 * kTileCols;  // Of one token.
constexpr int kPassBytes = kWarp * kChunkBytes;

// A stage has the strips' weights, and then the tokens.
struct Stage {
  int tiles;  // Whole slabs.
  int strip_bytes;
  int token_bytes;
  int bytes;
};

struct Part {
  Segment segment;
  Stage stage;
  int team_warps;
  int strips;      // For a block.
  int all_strips;  // For each y of the grid.
  int first_block;
};

struct Problem {
  int first_blocks[kLaunchSegments - 1];  // Of the later parts.
  bool in_bulk;                           // Whether bulk copies (TMA) fill the ring.
  Part parts[kLaunchSegments];
  HalfRows x;
  Output out;
};

// One producer's strips or tokens. Each stage takes the next `piece` bytes of every row.
struct Rows {
  const uint8_t* from;
  int count, length, piece;
  int from_stride, to_stride;

  GPU_INLINE void copy_in_bulk(uint8_t* to, int bytes, Barrier& full) const {
    if (lane_id() == 0) full.arrive_expecting(count * bytes);
    __syncwarp();
    if (lane_id() < count)
      copy_bulk(to + lane_id() * to_stride, from + lane_id() * from_stride, bytes, full);
  }

  // Both copy loops are unrolled, since a copy holds on to its address register for a long time.
  GPU_INLINE void copy_long(uint8_t* to, int bytes) const {
    constexpr int kRunBytes = 5 * kPassBytes;
#pragma unroll 1
    for (int row = 0; row < count; ++row) {
#pragma unroll 1
      for (int own = lane_id() * kChunkBytes; own < bytes; own += kRunBytes) {
#pragma unroll
        for (int at = 0; at < kRunBytes; at += kPassBytes)
          if (at < bytes - own)
            copy_async(to + (row * to_stride + own) + at, from + (row * from_stride + own) + at);
      }
    }
  }
  GPU_INLINE void copy_short(uint8_t* to, int bytes) const {
#pragma unroll 1
    for (int own = lane_id() * kChunkBytes; own < bytes; own += kPassBytes) {
#pragma unroll 4
      for (int row = 0; row < count; ++row)
        copy_async(to + (row * to_stride + own), from + (row * from_stride + own));
    }
  }
};

template <int kOctets>
class Block {
  using Sums = float[kOctets][4];

 public:
  GPU_INLINE Block(const Problem& p, Ring<kStages>& ring)
      : p_(p),
        ring_(ring),
        part_(p.parts[(blockIdx.x >= p.first_blocks[0]) + (blockIdx.x >= p.first_blocks[1])]),
        segment_(part_.segment),
        stage_(part_.stage) {
    const int skipped = (blockIdx.x - part_.first_block) * part_.strips;
    strips_ = min(part_.all_strips - skipped, part_.strips);
    first_strip_ = blockIdx.y * part_.all_strips + skipped;
  }

  GPU_INLINE void run() const {
    const int consumers = strips_ * part_.team_warps;
    ring_.init(consumers, kProducers * (in_bulk() ? 1 : kWarp));
    __syncthreads();
    start_next_kernel();

    const int consumer = uniform_warp_id() - kProducers;
    Sums sums = {};
    if (consumer < 0)
      produce(consumer + kProducers);
    else if (consumer < consumers)
      with_tile(segment_.layout, [&](auto tag) GPU_INLINE_LAMBDA {
        consume<typename decltype(tag)::Type>(consumer, sums);
      });
    await_inputs();
    finish(consumer, sums);
  }

 private:
  GPU_INLINE bool in_bulk() const { return kHasBulkCopies && p_.in_bulk; }
  GPU_INLINE uint8_t* memory(Cursor at) const { return dynamic_shared() + at.slot * stage_.bytes; }
  GPU_INLINE int tokens_offset() const { return part_.strips * stage_.strip_bytes; }

  GPU_INLINE Rows all_rows(bool tokens) const {
    if (!tokens)
      return {segment_.strip(first_strip_), strips_,
              segment_.strip_bytes,         stage_.strip_bytes,
              segment_.strip_bytes,         stage_.strip_bytes};
    const int first_tile = segment_.first_tile + blockIdx.y * segment_.col_tiles;
    return {reinterpret_cast<const uint8_t*>(p_.x.values + first_tile * kTileCols),
            p_.x.rows,
            segment_.col_tiles * kTileRowBytes,
            stage_.tiles * kTileRowBytes,
            2 * p_.x.stride,
            stage_.token_bytes};
  }

  // Half of the producers copy the strips and half the tokens, with rows interleaved among each
  // half.
  GPU_INLINE void produce(int producer) const {
    constexpr int kHalfProducers = kProducers / 2;
    const bool tokens = producer >= kHalfProducers;
    const int member = producer % kHalfProducers;
    Rows rows = all_rows(tokens);
    const int offset = (tokens ? tokens_offset() : 0) + member * rows.to_stride;
    rows.from += member * rows.from_stride;
    rows.count = ceil_div(rows.count - member, kHalfProducers);
    rows.from_stride *= kHalfProducers;
    rows.to_stride *= kHalfProducers;
    if (tokens) await_inputs();

    Cursor at;
#pragma unroll 1
    for (int left = rows.length; left > 0; left -= rows.piece, rows.from += rows.piece) {
      const int bytes = min(left, rows.piece);
      Barrier& full = ring_.acquire(at);
      uint8_t* to = memory(at) + offset;
      if (in_bulk()) {
        rows.copy_in_bulk(to, bytes, full);
      } else {
        tokens ? rows.copy_short(to, bytes) : rows.copy_long(to, bytes);
        full.arrive_after_copies();
      }
      at.advance(kStages);
    }
  }

  template <class Tile>
  GPU_INLINE void consume(int consumer, Sums& sums) const {
    const int strip_offset = consumer / part_.team_warps * stage_.strip_bytes;
    const int member = consumer % part_.team_warps;
    int own_tokens[kOctets];
#pragma unroll
    for (int j = 0; j < kOctets; ++j)
      own_tokens[j] = tokens_offset() + lane_id() / 8 * kChunkBytes +
                      min(8 * j + lane_id() % 8, p_.x.rows - 1) * stage_.token_bytes;

    Cursor at;
#pragma unroll 1
    for (int left = segment_.col_tiles; left > 0; left -= stage_.tiles, at.advance(kStages)) {
      ring_.await(at);
#pragma unroll 1
      for (int index = member; index < min(left, stage_.tiles); index += part_.team_warps) {
        Tile tile;
        tile.read(segment_, memory(at) + strip_offset, index, lane_id());
        multiply(tile, memory(at) + index * kTileRowBytes, own_tokens, sums);
      }
      __syncwarp();
      ring_.release_by_warp(at.slot);
    }
  }

  template <class Tile>
  GPU_INLINE void multiply(const Tile& tile, const uint8_t* columns,
                           const int (&own_tokens)[kOctets], Sums& sums) const {
#pragma unroll
    for (int step = 0; step < kTileSteps; step += 2) {
      uint4 b[kOctets];
#pragma unroll
      for (int j = 0; j < kOctets; ++j)
        b[j] = load_matrices(columns + own_tokens[j] + 2 * step * kChunkBytes);
      const auto first = bits_as<uint4>(weight_fragment(tile, step, segment_));
      const auto second = bits_as<uint4>(weight_fragment(tile, step + 1, segment_));
#pragma unroll
      for (int j = 0; j < kOctets; ++j) mma_m16n8k16(sums[j], first, b[j].x, b[j].y);
#pragma unroll
      for (int j = 0; j < kOctets; ++j) mma_m16n8k16(sums[j], second, b[j].z, b[j].w);
    }
  }

  // Adds up each team's sums, through the ring's memory. A warp takes an octet of a strip.
  GPU_INLINE void finish(int consumer, const Sums& sums) const {
    const auto share = [](int owner, int octet) -> float4& {
      return reinterpret_cast<float4*>(
          dynamic_shared())[(owner * kOctets + octet) * kWarp + lane_id()];
    };
    __syncthreads();
    if (consumer >= 0) {
#pragma unroll
      for (int j = 0; j < kOctets; ++j) share(consumer, j) = bits_as<float4>(sums[j]);
    }
    __syncthreads();
#pragma unroll 1
    for (int item = warp_id(); item < strips_ * kOctets; item += kThreads / kWarp) {
      const int strip = item / kOctets, octet = item % kOctets;
      float2 totals[2] = {};
#pragma unroll 4
      for (int member = 0; member < part_.team_warps; ++member) {
        const float4 own = share(strip * part_.team_warps + member, octet);
        totals[0] = {totals[0].x + own.x, totals[0].y + own.z};
        totals[1] = {totals[1].x + own.y, totals[1].y + own.w};
      }
      const Place origin{8 * octet + lane_id() % 4 * 2,
                         (first_strip_ + strip) * kTileRows + lane_id() / 4 * 2};
      emit(p_.x, segment_, p_.out, totals, origin, [](int i) { return Place{i, 0}; });
    }
  }

  const Problem& p_;
  Ring<kStages>& ring_;
  const Part& part_;
  const Segment& segment_;
  const Stage& stage_;
  int first_strip_, strips_;
};

template <int kOctets>
__global__ void __launch_bounds__(kThreads) small_batch_kernel(const __grid_constant__ Problem p) {
  __shared__ Ring<kStages> ring;
  Block<kOctets>(p, ring).run();
}

// The layout of a stage of at least `tiles` tiles.
Stage stage_of(const Segment& segment, int tiles, int strips, int tokens) {
  return with_tile(segment.layout, [&](auto tag) {
    using Tile = typename decltype(tag)::Type;
    Stage stage{round_up(tiles, Tile::kSlabTiles)};
    stage.strip_bytes = Tile::strip_bytes(segment, stage.tiles);
    // One chunk more would spread the banks best, but two let copies write whole sectors.
    stage.token_bytes = stage.tiles * kTileRowBytes + (tokens <= 16 ? 2 : 1) * kChunkBytes;
    stage.bytes =
        round_up(strips * stage.strip_bytes + tokens * stage.token_bytes, kSharedLineBytes);
    return stage;
  });
}

}  // namespace

void small_batch_gemm_mma(Stream& stream, const Gemm& gemm) {
  if (try_gemv(stream, gemm)) return;
  stream.note("linear/skinny");
  normalise_source(stream, gemm);
  const int tokens = gemm.x.rows;
  const auto fits = [&](const Segment& segment, int tiles, int strips) {
    return kStages * stage_of(segment, tiles, strips, tokens).bytes <=
           stream.shared_bytes - kStaticBytes;
  };
  int max_strips = kConsumers;
  for (const Segment& segment : gemm.segments)
    while (!fits(segment, 1, max_strips)) --max_strips;
  const BlockShares shares(stream, gemm, max_strips);

  Problem p{.in_bulk = stream.overlap, .x = gemm.x, .out = gemm.out};
  int blocks = 0;
  int shared_bytes = exclusive_bytes(stream);  // Also enough for the sums.
  for (size_t i = 0; i < kLaunchSegments; ++i) {
    if (i > 0) p.first_blocks[i - 1] = blocks;
    if (i >= gemm.segments.size()) continue;
    const Segment& segment = gemm.segments[i];
    const int strips = shares.strips(segment);
    const int warps = strips == 1 ? 2 * kLargestTeam : std::min(kConsumers / strips, kLargestTeam);
    int tiles = std::min(warps * kWarpTiles, segment.col_tiles);
    while (!fits(segment, tiles, strips)) --tiles;
    const Stage stage = stage_of(segment, tiles, strips, tokens);
    const int team_warps = ceil_div(stage.tiles, ceil_div(stage.tiles, warps));
    p.parts[i] = {segment, stage, team_warps, strips, shares.all_strips(segment), blocks};
    shared_bytes = std::max(shared_bytes, kStages * stage.bytes);
    blocks += ceil_div(shares.all_strips(segment), strips);
  }
  const auto kernel = tokens <= 8    ? small_batch_kernel<1>
                      : tokens <= 16 ? small_batch_kernel<2>
                                     : small_batch_kernel<4>;
  stream.launch(kernel, {dim3(blocks, gemm.segments.front().blocks), kThreads, shared_bytes}, p);
}

}  // namespace tessera::gpu
