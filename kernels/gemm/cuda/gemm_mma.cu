// The prefill GEMM on mma.sync: weights go from memory straight into the A operand.
//
// Work      One block for a panel and kTokens tokens, 64 columns at a time. A warp multiplies its
//           own strips by all of those tokens, so only activations pass through shared memory, and
//           a lane meets only the scales of the rows that it has read.
// Numerics  With kInt8, quantised weights meet int8 activations, and each group's exact integer
//           sum is scaled into f32. Offsets meet each step's mean activation in one f16 MMA for
//           every four tiles. Otherwise weights become f16 and meet f16 activations. With
//           kHalfSums, a tile's sum is in f16, at twice the rate on GeForce cards, and is then
//           scaled into f32. With kFp8, E4M3 weights meet E4M3 activations, and each tile's sum is
//           scaled into f32. The number of tokens in a block changes no bit.
// Roofline  Scaling costs 8 FMAs for each mma of 32 columns, or 12 where scales are for 16. On an
//           H100 their register reads are the limit: 23 cycles for an mma that takes 6.
#include "kernels/device/cuda/kernels.h"
#include "kernels/device/gpu/peak_rates.cuh"
#include "kernels/gemm/cuda/fp8_rows.h"
#include "kernels/gemm/cuda/token_ring.cuh"
#include "kernels/gemm/gpu/epilogue.cuh"
#include "kernels/gemm/gpu/grouping.cuh"
#include "kernels/moe/cuda/expert_kernels.h"

namespace tessera::gpu {
namespace {

constexpr int kPanelStrips = kPanelRows / kTileRows;
constexpr int kBatch = 4;  // Octets (8 tokens) that are skipped, or finished, together.

enum class Arithmetic : uint8_t { kInt8, kFp8, kHalfSums, kFloatSums };

template <Arithmetic kArithmetic, int kTokens_>
struct Shape {
  static constexpr bool kFp8 = kArithmetic == Arithmetic::kFp8;
  static constexpr bool kBytes = kFp8 || kArithmetic == Arithmetic::kInt8;
  static constexpr bool kScaled =
      !kFp8 && kArithmetic != Arithmetic::kFloatSums;  // It reads ByteRows.
  static constexpr int kTokens = kTokens_;
  static constexpr int kOctets = kTokens / kOctet;
  static constexpr int kStrips = kTokens == kLargeExpertTile ? 2 : 1;  // Of each warp.
  static constexpr int kThreads = kPanelStrips / kStrips * kWarp;

  // Lane 4p + t has row 2p for tokens 2t and 2t + 1 of an octet, and then row 2p + 1.
  using Sums = float[kStrips][kOctets][4];
};

// A lane's share of a tile as f16.
template <class Tile>
struct HalfWeights {
  uint4 steps[kTileSteps];

  GPU_INLINE void unpack(const Tile& tile, const Segment& segment, const BoostWords& boost) {
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step)
      steps[step] = bits_as<uint4>(tile.boosted_fragment(step, segment, boost));
  }

  struct Tokens {
    uint4 values[2];

    template <class Stage>
    GPU_INLINE Tokens(Stage stage, int octet)
        : values{stage.values(octet, 0), stage.values(octet, 4)} {}
  };

  GPU_INLINE void multiply(const Tokens& tokens, float (&sums)[4]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      mma_m16n8k16(sums, steps[2 * half], tokens.values[half].x, tokens.values[half].y);
      mma_m16n8k16(sums, steps[2 * half + 1], tokens.values[half].z, tokens.values[half].w);
    }
  }
};

template <class Tile>
struct HalfSumWeights : HalfWeights<Tile> {
  struct Tokens : HalfWeights<Tile>::Tokens {
    float scales[2];

    template <class Stage>
    GPU_INLINE Tokens(Stage stage, int octet)
        : HalfWeights<Tile>::Tokens(stage, octet),
          scales{*stage.scales(octet * kOctet + lane_id() % 4 * 2),
                 *stage.scales(octet * kOctet + lane_id() % 4 * 2 + 1)} {}
  };

  GPU_INLINE void multiply(const Tokens& tokens, float (&sums)[4]) const {
    uint32_t pairs[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 b = tokens.values[half];
      mma_m16n8k16_f16(pairs, this->steps[2 * half], b.x, b.y);
      mma_m16n8k16_f16(pairs, this->steps[2 * half + 1], b.z, b.w);
    }
#pragma unroll
    for (int e = 0; e < 4; e += 2) {
      const float2 pair = unpack_halves(pairs[e / 2]);
      sums[e] = fmaf(pair.x, tokens.scales[0], sums[e]);
      sums[e + 1] = fmaf(pair.y, tokens.scales[1], sums[e + 1]);
    }
  }
};

// A lane's share of a tile as signed bytes, with its rows' scales.
template <class Tile>
struct ByteWeights {
  static constexpr int kParts = 2 / Tile::kScaleSteps;  // Of a group, each with its own scale.
  // An integer sum that starts from these bits is also the float kBias + sum, with no conversion.
  static constexpr int kBiasBits = 0x4b400000;
  static constexpr float kBias = 0x1.8p23F;

  // One term can unbias both parts, at an error of half of the larger scale. That is nothing where
  // the scales are small multiples of one factor.
  static constexpr bool kJoint = kParts == 2 && Tile::kSharesFactors;

  uint4 levels[2];             // [group]
  float scales[2][2][kParts];  // [group, side, part]
  float unbias[2][2];          // [group, side]

  GPU_INLINE void unpack(const Tile& tile, const Segment& segment, const BoostWords& /*boost*/) {
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      const int step = 2 * group;
      levels[group] = {tile.levels(step, 0, segment), tile.levels(step, 1, segment),
                       tile.levels(step + 1, 0, segment), tile.levels(step + 1, 1, segment)};
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        float* own = scales[group][side];
#pragma unroll
        for (int part = 0; part < kParts; ++part)
          own[part] = __half2float(tile.affine(step + part, side).scale);
        unbias[group][side] = -kBias * (kJoint ? own[0] + own[kParts - 1] : own[0]);
      }
    }
  }

  struct Tokens {
    Words<kTileSteps> steps;
    Words<4> scales;  // [token, group]

    template <class Stage>
    GPU_INLINE Tokens(Stage stage, int octet)
        : steps(bits_as<Words<kTileSteps>>(stage.values(octet, 0))),
          scales(load<Words<4>>(stage.scales(octet * kOctet + lane_id() % 4 * 2))) {}
  };

  GPU_INLINE void multiply(const Tokens& tokens, float (&sums)[4]) const {
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      int dots[kParts][4];
#pragma unroll
      for (int n = 0; n < 4 * kParts; ++n) dots[n / 4][n % 4] = kBiasBits;
      const uint4 a = levels[group];
      const uint32_t* b = tokens.steps.at + 2 * group;
      if constexpr (kParts == 1) {
        mma_m16n8k32(dots[0], a, b[0], b[1]);
      } else {
        mma_m16n8k16(dots[0], a.x, a.y, b[0]);
        mma_m16n8k16(dots[1], a.z, a.w, b[1]);
      }
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        float scaled = unbias[group][e / 2];
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          const float dot = bits_as<float>(dots[part][e]);
          scaled =
              fmaf(part == 0 || kJoint ? dot : dot - kBias, scales[group][e / 2][part], scaled);
        }
        sums[e] = fmaf(scaled, bits_as<float>(tokens.scales.at[e % 2 * 2 + group]), sums[e]);
      }
    }
  }
};

struct Fp8Weights {
  Fp8Tile own;

  GPU_INLINE void unpack(const Fp8Tile& tile, const Segment& /*segment*/,
                         const BoostWords& /*boost*/) {
    own = tile;
  }

  struct Tokens {
    uint4 values;

    template <class Stage>
    GPU_INLINE Tokens(Stage stage, int octet) : values(stage.values(octet, 0)) {}
  };

  GPU_INLINE void multiply(const Tokens& tokens, float (&sums)[4]) const {
    float dots[4] = {};
    mma_m16n8k32_fp8(dots, own.operand(0), tokens.values.x, tokens.values.y);
    mma_m16n8k32_fp8(dots, own.operand(1), tokens.values.z, tokens.values.w);
#pragma unroll
    for (int e = 0; e < 4; ++e)
      sums[e] = fmaf(dots[e], e < 2 ? own.scales.x : own.scales.y, sums[e]);
  }
};

// Adds the offsets' term of the run of tiles that ends with `index`. Lane 4p + t reads the scales
// of the run's tile t again, whose steps become its four columns of the A operand. Past the last
// tile, the means are zeros.
template <class S, class Tile>
GPU_INLINE void add_offsets(const Segment& segment, const uint8_t* strip, unsigned index,
                            typename S::Sums& sums) {
  uint4 offsets[S::kStrips];
#pragma unroll
  for (int i = 0; i < S::kStrips; ++i) {
    Tile own;
    own.read_scales(segment, strip + i * segment.strip_bytes,
                    min(index / kRunTiles * kRunTiles + lane_id() % kRunTiles, index), lane_id());
    const auto pair = [&](int step, int side) {
      const __half2 two =
          __halves2half2(own.affine(step, side).offset, own.affine(step + 1, side).offset);
      return bits_as<uint32_t>(__hmul2(two, __float2half2_rn(kStepCols)));
    };
    offsets[i] = {pair(0, 0), pair(0, 1), pair(2, 0), pair(2, 1)};
  }
#pragma unroll
  for (int octet = 0; octet < S::kOctets; ++octet) {
    const auto means = load<uint2>(TokenRing<S>::means(index, octet * kOctet) + 8 * lane_id());
#pragma unroll
    for (int i = 0; i < S::kStrips; ++i) mma_m16n8k16(sums[i][octet], offsets[i], means.x, means.y);
  }
}

// Prefetches later tiles into L2: registers hold only the next, which would come from memory too
// late.
template <class S, class Tile>
GPU_INLINE void prefetch_tiles(const Segment& segment, const uint8_t* strip, unsigned index) {
  constexpr int kAhead = 6, kLine = 128, kLanes = kWarp / S::kStrips;
  const int within = lane_id() % kLanes * kLine;
  const int offset = Tile::slab_offset(segment, index + kAhead) +
                     (index + kAhead) % Tile::kSlabTiles * Tile::tile_bytes(segment) + within;
  if (within < Tile::tile_bytes(segment) + kLine / 2 && offset < segment.strip_bytes)
    prefetch(strip + (lane_id() / kLanes * segment.strip_bytes + offset));
}

template <class S, class Tile>
GPU_INLINE void multiply_strips(const Segment& segment, const uint8_t* strip, TokenRing<S> ring,
                                int tokens, int split_tiles, typename S::Sums& sums) {
  using Weights =
      std::conditional_t<S::kBytes, std::conditional_t<S::kFp8, Fp8Weights, ByteWeights<Tile>>,
                         std::conditional_t<S::kScaled, HalfSumWeights<Tile>, HalfWeights<Tile>>>;
  constexpr bool kOffsets = S::kBytes && Tile::kHasOffset;
  const BoostWords boost = S::kBytes ? BoostWords{} : BoostWords::of(segment.boost);
  Tile tiles[S::kStrips];
  const auto fetch = [&](int index) {
#pragma unroll
    for (int i = 0; i < S::kStrips; ++i)
      tiles[i].fetch(segment, strip + i * segment.strip_bytes, index, lane_id());
  };
  constexpr bool kSplits = !S::kScaled && !S::kFp8;
  typename S::Sums total = {};
  unsigned split_end = split_tiles;
  fetch(0);
  begin_kernel();
  ring.template fill<kOffsets>();
#pragma unroll 1
  for (unsigned index = 0; index < segment.col_tiles; ++index) {
    Weights weights[S::kStrips];
#pragma unroll
    for (int i = 0; i < S::kStrips; ++i) {
      tiles[i].expand(segment);
      weights[i].unpack(tiles[i], segment, boost);
    }
    const bool last = index + 1 == segment.col_tiles;
    fetch(last ? index : index + 1);
    prefetch_tiles<S, Tile>(segment, strip, index);
    const auto stage = ring.template await<kOffsets>(index);
#pragma unroll
    for (int octet = 0; octet < S::kOctets; ++octet) {
      if (octet > 0 && octet % kBatch == 0 && octet * kOctet >= tokens) break;
      const typename Weights::Tokens some(stage, octet);
#pragma unroll
      for (int i = 0; i < S::kStrips; ++i) weights[i].multiply(some, sums[i][octet]);
    }
    if constexpr (kOffsets)
      if (index % kRunTiles == kRunTiles - 1 || last)
        add_offsets<S, Tile>(segment, strip, index, sums);
    if (kSplits && (index + 1 == split_end || last)) {
      split_end += split_tiles;
#pragma unroll
      for (int i = 0; i < 4 * S::kOctets; ++i) {
        float& sum = sums[0][i / 4][i % 4];
        total[0][i / 4][i % 4] += sum;
        sum = last ? total[0][i / 4][i % 4] : 0;
      }
    }
  }
}

template <class S>
GPU_INLINE void finish(const HalfRows& row_scales, const Segment& segment, const Output& out,
                       int first_token, int first_strip, const typename S::Sums& sums) {
  const float unit = S::kFp8 ? kFp8RowsUnit : S::kBytes ? 1 : segment.boost.unit;
  const Place origin{first_token + lane_id() % 4 * 2, first_strip * kTileRows + lane_id() / 4 * 2};
#pragma unroll
  for (int first = 0; first < S::kOctets; first += kBatch) {
    float2 pairs[2 * kBatch * S::kStrips];
#pragma unroll
    for (int n = 0; n < 2 * kBatch * S::kStrips; ++n) {
      const float* own = sums[n % S::kStrips][first + n / S::kStrips / 2] + n / S::kStrips % 2;
      pairs[n] = {unit * own[0], unit * own[2]};
    }
    emit(row_scales, segment, out, pairs, origin, [&](int n) {
      return Place{(first + n / S::kStrips / 2) * kOctet + n / S::kStrips % 2,
                   n % S::kStrips * kTileRows};
    });
  }
}

// One kernel has the loops of all layouts, and so a single copy of the long epilogue.
template <class S>
__global__ void __launch_bounds__(S::kThreads, 2)
    mma_kernel(HalfRows x, ByteRows bytes, Segment segment, Output out, Grouping groups) {
  const ExpertTile expert_tile = expert_tile_at<S::kTokens>(groups, x, blockIdx.x);
  if (expert_tile.first == expert_tile.end) return;
  const TokenRing<S> ring(x, bytes, groups, expert_tile, segment.input_tile(blockIdx.y),
                          segment.col_tiles);
  const int first_strip = blockIdx.y * kPanelStrips + warp_id() * S::kStrips;
  const uint8_t* strip = segment.strip(expert_tile.expert * segment.strips() + first_strip);
  typename S::Sums sums = {};
  with_tile(segment.layout, [&](auto tag) GPU_INLINE_LAMBDA {
    using Tile = typename decltype(tag)::Type;
    if constexpr (S::kFp8 ? std::is_same_v<Tile, Fp8Tile> : Tile::kQuantised || !S::kBytes)
      multiply_strips<S, Tile>(segment, strip, ring, expert_tile.end - expert_tile.first,
                               groups.split_tiles, sums);
  });
  finish<S>(row_scales_of(groups, x, expert_tile), segment, out, expert_tile.first, first_strip,
            sums);
}

template <class S>
void launch(Stream& stream, const Gemm& gemm, const Grouping& groups, const ByteRows& bytes,
            const Segment& segment) {
  const dim3 blocks(count_expert_tiles<S::kTokens>(groups, gemm.x), segment.panels());
  stream.launch(mma_kernel<S>, {blocks, S::kThreads, TokenRing<S>::kSharedBytes}, gemm.x, bytes,
                segment, gemm.out, groups);
}

// Decode must give the GEMV's bits. A router, which is small, should not tip near ties.
template <int kTokens>
void launch_halves(Stream& stream, const Gemm& gemm, const Grouping& groups,
                   const ByteRows& /*bytes*/, const Segment& segment) {
  constexpr int kMaxRouterRows = 512;
  if (stream.decodes() || (groups.expert_tiles == nullptr && segment.rows <= kMaxRouterRows))
    return launch<Shape<Arithmetic::kFloatSums, kSmallTileTokens>>(stream, gemm, groups, {},
                                                                   segment);
  launch<Shape<Arithmetic::kHalfSums, kTokens>>(
      stream, gemm, groups, scale_for_half_sums(stream, gemm.x, segment), segment);
}

}  // namespace

void grouped_mma(Stream& stream, const Gemm& gemm, const Grouping& groups) {
  constexpr int kLarge = kLargeExpertTile, kSmall = kSmallTileTokens;
  launch_tiles(
      stream, gemm, groups,
      {launch_halves<kSmall>, launch_halves<kLarge>, launch<Shape<Arithmetic::kInt8, kSmall>>,
       launch<Shape<Arithmetic::kInt8, kLarge>>});
}

void gemm_mma(Stream& stream, const Gemm& gemm) {
  if (!gemm.is_fp8() || stream.decodes()) return grouped_mma(stream, gemm, {});
  stream.note("gemm/fp8-mma");
  Gemm rounded = gemm;
  rounded.x = fp8_input(stream, gemm);
  for (const Segment& segment : gemm.segments)
    (takes_large_tiles(stream, gemm, {}, segment)
         ? launch<Shape<Arithmetic::kFp8, kLargeExpertTile>>
         : launch<Shape<Arithmetic::kFp8, kSmallTileTokens>>)(stream, rounded, {}, {}, segment);
}

double load_mma_f16(Stream& stream) { return load_mma_peak<Mma, float>(stream); }
double load_mma_int8(Stream& stream) { return load_mma_peak<Mma, int>(stream); }

}  // namespace tessera::gpu
