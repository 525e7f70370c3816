// The GEMV's inner loop: a warp streams its runs past up to eight tokens in shared memory.
#pragma once

#include "kernels/arch/cuda/mma.cuh"
#include "kernels/gemm/cuda/weight_ring.cuh"

namespace tessera::gpu {

inline constexpr int kGemvTokens = 8;  // The columns of one mma.sync.
inline constexpr int kStripPairs = kTileRows / 2;

// Rows of f16, padded with zeros to whole splits, and then so that ldmatrix meets every bank once.
struct StagedTokens {
  uint8_t* data;
  int cols;  // With the zeros.

  static constexpr int padded(const Segment& segment) {
    return SplitK::whole(segment).tiles * kTileCols;
  }
  static constexpr int bytes(const Segment& segment, int tokens) {
    return round_up(tokens * (2 * padded(segment) + kChunkBytes), kSharedLineBytes);
  }

  GPU_INLINE uint8_t* row(int token) const { return data + token * (2 * cols + kChunkBytes); }

  // This lane's address for ldmatrix in a tile of eight tokens from `first` on. Those from `end` on
  // repeat the last.
  GPU_INLINE const uint8_t* octet(int first, int end, int tile) const {
    return row(min(first + lane_id() % 8, end - 1)) + lane_id() / 8 * kChunkBytes +
           2 * tile * kTileCols;
  }

  // By `threads` threads, of which this is number `thread`. It only starts the copies.
  GPU_INLINE void copy(int token, const uint16_t* from, int count, int thread, int threads) const {
#pragma unroll 2
    for (int col = 8 * thread; col < cols; col += 8 * threads)
      copy_async(row(token) + 2 * col, from + (col < count ? col : 0), col < count);
  }
};

// The sums of a block's runs: [run, token, pair of rows].
struct RunSums {
  float2* data;
  int tokens;

  static constexpr int bytes(int runs, int tokens) {
    return round_up<int>(runs * tokens * kStripPairs * sizeof(float2), kSharedLineBytes);
  }
  GPU_INLINE float2& at(int run, int token, int pair) const {
    return data[(run * tokens + token) * kStripPairs + pair];
  }
  // Of a strip's splits, which are consecutive runs.
  GPU_INLINE float2 total(const float2* first, SplitK splits) const {
    const auto part = [&](int i) {
      return i < splits.count ? first[i * tokens * kStripPairs] : float2{0, 0};
    };
    const int each = splits.paired() ? 2 : 1;
    float2 sum{0, 0};
#pragma unroll
    for (int i = 0; i < SplitK::kMaxUnpaired; ++i) {
      const float2 even = part(i * each), odd = part(splits.paired() ? 2 * i + 1 : splits.count);
      sum = {sum.x + (even.x + odd.x), sum.y + (even.y + odd.y)};
    }
    return sum;
  }
};

// What a warp multiplies: `count` runs of `tiles` tiles, by the tokens from `first_tile` on. Their
// sums go to runs `first`, `first + step` and so on.
struct GemvWork {
  int first_tile, tiles;
  int first, step, count;
};

// One split of a strip, `tiles` long. `columns` is a StagedTokens::octet().
template <class Tile>
GPU_INLINE void multiply_split(const Segment& segment, const BoostWords& boost, WeightRing& ring,
                               const uint8_t* columns, int tiles, float (&sums)[4]) {
  constexpr int kTileBytes = 2 * kTileCols;
  // The kernel is short, and code that runs for the first time is slow. Only the smallest formats,
  // which are bound by arithmetic, repay unrolling.
  constexpr int kUnroll = Tile::kHasCodebook || Tile::kMaxSlabBytes < 1600 ? Tile::kSlabTiles : 1;
#pragma unroll 1
  for (int left = tiles; left > 0; left -= Tile::kSlabTiles) {
    const uint8_t* slab = ring.await();
#pragma unroll kUnroll
    for (int i = 0; i < Tile::kSlabTiles; ++i, columns += kTileBytes) {
      Tile tile = fetch_tile<Tile>(segment, slab, i % unsigned{Tile::kSlabTiles}, left);
      tile.expand(segment);
#pragma unroll
      for (int step = 0; step < kTileSteps; step += 2) {
        const uint4 b = load_matrices(columns + 2 * step * kStepCols);
        mma_m16n8k16(sums, bits_as<uint4>(tile.boosted_fragment(step, segment, boost)), b.x, b.y);
        mma_m16n8k16(sums, bits_as<uint4>(tile.boosted_fragment(step + 1, segment, boost)), b.z,
                     b.w);
      }
    }
    ring.release<Tile>();
  }
}

template <class Tile>
GPU_INLINE void multiply_runs_as(const Segment& segment, WeightRing& ring, const uint8_t* tokens,
                                 const GemvWork& work, const RunSums& out) {
  const BoostWords boost = BoostWords::of(segment.boost);
#pragma unroll 1
  for (int run = 0; run < work.count; ++run) {
    float sums[4] = {};
    multiply_split<Tile>(segment, boost, ring, tokens, work.tiles, sums);
    const float unit = segment.boost.unit;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (const int token = lane_id() % 4 * 2 + i; token < out.tokens)
        out.at(work.first + run * work.step, token, lane_id() / 4) = {unit * sums[i],
                                                                      unit * sums[i + 2]};
  }
}

// Multiplies by out.tokens rows of `tokens`, from `first_token` on.
GPU_INLINE void multiply_runs(const Segment& segment, WeightRing& ring, const StagedTokens& tokens,
                              int first_token, const GemvWork& work, const RunSums& out) {
  const uint8_t* own = tokens.octet(first_token, first_token + out.tokens, work.first_tile);
  with_tile(segment.layout, [&](auto tag) GPU_INLINE_LAMBDA {
    multiply_runs_as<typename decltype(tag)::Type>(segment, ring, own, work, out);
  });
}

}  // namespace tessera::gpu
