// The prefill GEMM on WMMA, whose operands only shared memory can put in order.
//
// Work      One block for 128 rows and kTokens tokens, 64 columns at a time, double-buffered. Each
//           warp unpacks one strip's next tile into shared memory while activations arrive by
//           asynchronous copy, then multiplies 32 rows by half of the tokens. One kernel has the
//           loops of all layouts, and so a single copy of the long epilogue.
// Numerics  With kBytes, quantised weights meet int8 activations, and each group's exact integer
//           sum is scaled into f32. Offsets meet each step's mean activation in one f16 MMA for
//           every four tiles. Otherwise weights become f16 and meet f16 activations. A sum runs
//           through the columns in order, whatever kTokens is and wherever its token lies.
// Roofline  Scaling costs two FMAs for each sum of 32 products, or of 16 in Q6_K.
#pragma once

#include "kernels/arch/gpu/fragments.cuh"
#include "kernels/gemm/gpu/epilogue.cuh"
#include "kernels/gemm/gpu/grouping.cuh"
#include "kernels/quant/gpu/tiles.cuh"

namespace tessera::gpu {

inline constexpr int kTiledThreads = kPanelRows / kTileRows * kWarp;

// One warp's share of a block's results.
template <class MmaTraits, int kTokens>
struct TiledSums {
  static constexpr int kRowFragments = 2;
  static constexpr int kTokenFragments = kTokens / 2 / kFragmentRows;

  GPU_INLINE static int row(int i) {
    return warp_id() / 2 * (kRowFragments * kFragmentRows) + i * kFragmentRows;
  }
  GPU_INLINE static int token(int j) { return warp_id() % 2 * (kTokens / 2) + j * kFragmentRows; }

  GPU_INLINE void finish(const HalfRows& row_scales, const Segment& segment, const Output& out,
                         int first_token) const {
    constexpr int kPairs = kLaneSums / 2;
#pragma unroll
    for (int j = 0; j < kTokenFragments; ++j) {
      float2 pairs[kRowFragments * kPairs];
#pragma unroll
      for (int n = 0; n < kRowFragments * kPairs; ++n)
        pairs[n] = {of[n / kPairs][j].at[n % kPairs * 2], of[n / kPairs][j].at[n % kPairs * 2 + 1]};
      const Place origin{first_token + token(j) + MmaTraits::row(0),
                         static_cast<int>(blockIdx.y) * kPanelRows + row(0) + MmaTraits::col(0)};
      emit(row_scales, segment, out, pairs, origin, [](int n) {
        const int e = n % kPairs * 2;
        return Place{MmaTraits::row(e) - MmaTraits::row(0),
                     n / kPairs * kFragmentRows + MmaTraits::col(e) - MmaTraits::col(0)};
      });
    }
  }

  Sums<float> of[kRowFragments][kTokenFragments] = {};
};

// The input rows that one thread copies from.
template <bool kBytes, int kTokens>
struct TiledSources {
  static constexpr int kChunks = kTileCols * (kBytes ? 1 : 2) / kChunkBytes;  // Of a token's tile.
  static constexpr int kPassTokens = kTiledThreads / kChunks;
  static constexpr int kPasses = ceil_div(kTokens, kPassTokens);

  GPU_INLINE static int token(int pass) { return pass * kPassTokens + threadIdx.x / kChunks; }

  GPU_INLINE TiledSources(const Grouping& groups, const ExpertTile& expert_tile) {
    const auto source = [&](int offset) {
      return groups.source(min(expert_tile.first + offset, expert_tile.end - 1));
    };
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) of_values[pass] = source(token(pass));
    of_scales = source(threadIdx.x / 2);
  }

  uint32_t of_values[kPasses];
  uint32_t of_scales;
};

template <class MmaTraits, class Tile, bool kBytes, int kTokens>
class TiledGemm {
 public:
  static constexpr int kRowBytes = kBytes ? kTileCols : 2 * kTileCols;
  static constexpr int kRowScales = kTileSteps / Tile::kScaleSteps;
  static constexpr int kScaleBytes =
      kPanelRows * kRowScales * sizeof(float2) + kTokens * 2 * sizeof(float);
  static constexpr int kStageBytes =
      (kPanelRows + kTokens) * kRowBytes + (kBytes ? kScaleBytes : 0);
  static constexpr bool kHasRuns = kBytes && Tile::kHasOffset;
  static constexpr int kRunRowBytes = 2 * ByteRows::kMeansRun;
  static constexpr int kSharedBytes =
      2 * kStageBytes + (kHasRuns ? (kPanelRows + kTokens) * kRunRowBytes : 0);

  using Results = TiledSums<MmaTraits, kTokens>;
  using Sources = TiledSources<kBytes, kTokens>;

  GPU_INLINE TiledGemm(const HalfRows& x, const ByteRows& bytes, const Segment& segment,
                       const Sources& sources, Results& sums)
      : x_(x), bytes_(bytes), segment_(segment), sources_(sources), sums_(sums) {}

  // `first_tile` is of the input.
  GPU_INLINE void compute(const uint8_t* strip, int first_tile) {
    Tile tile;
    tile.fetch(segment_, strip, 0, lane_id());
    // No column may be NaN if the first run ends early.
#pragma unroll
    for (int i = 0; i < (kHasRuns ? 2 * kRunTiles : 0); ++i) put_offset(i / 2, i % 2, __half{});
    begin_kernel();
    copy_tokens(0, first_tile);
#pragma unroll 1
    for (unsigned index = 0; index < segment_.col_tiles; ++index) {
      unpack(tile, index);
      await_copies<0>();
      __syncthreads();
      const bool more = index + 1 < segment_.col_tiles;
      if (kHasRuns && (index % kRunTiles == kRunTiles - 1 || !more)) {
        multiply_halves(run().offsets, run().means);
        __syncthreads();
      }
      if (more) {
        tile.fetch(segment_, strip, index + 1, lane_id());
        copy_tokens(index + 1, first_tile + index + 1);
      }
      if constexpr (kBytes)
        multiply_bytes(stage(index));
      else
        multiply_halves(stage(index).weights, stage(index).tokens);
    }
  }

 private:
  using Fragment = typename MmaTraits::Fragment;

  static constexpr int kRunTiles = ByteRows::kMeansRun / kTileSteps;
  static constexpr int kRowFragments = Results::kRowFragments;
  static constexpr int kTokenFragments = Results::kTokenFragments;
  // An integer sum that starts from these bits is also the float kBias + sum, with no conversion.
  static constexpr int kBiasBits = 0x4b400000;
  static constexpr float kBias = 0x1.8p23F;

  struct Stage {
    SharedTile<kRowBytes> weights, tokens;
    float2* weight_scales;  // [kRowScales, row] (scale, -kBias * scale)
    float* token_scales;    // [token, group]
  };

  // The offsets' term for kRunTiles tiles, with one column for each step.
  struct Run {
    SharedTile<kRunRowBytes> offsets, means;
  };

  GPU_INLINE static Stage stage(unsigned index) {
    uint8_t* start = dynamic_shared() + index % 2 * kStageBytes;
    auto* scales = reinterpret_cast<float2*>(start + (kPanelRows + kTokens) * kRowBytes);
    return {{start},
            {start + kPanelRows * kRowBytes},
            scales,
            reinterpret_cast<float*>(scales + kRowScales * kPanelRows)};
  }

  GPU_INLINE static Run run() {
    uint8_t* start = dynamic_shared() + 2 * kStageBytes;
    return {{start}, {start + kPanelRows * kRunRowBytes}};
  }

  GPU_INLINE void copy_tokens(unsigned index, unsigned input) const {
    const Stage to = stage(index);
    const auto* values = kBytes ? reinterpret_cast<const uint8_t*>(bytes_.values)
                                : reinterpret_cast<const uint8_t*>(x_.values);
    const uint32_t row_bytes = x_.stride * (kRowBytes / kTileCols);
    const int chunk = threadIdx.x % Sources::kChunks;
#pragma unroll
    for (int pass = 0; pass < Sources::kPasses; ++pass) {
      if (kTokens < Sources::kPassTokens && Sources::token(pass) >= kTokens) break;
      copy_async(from_row(to.tokens, pass * Sources::kPassTokens).at(Sources::token(0), chunk),
                 values + size_t{sources_.of_values[pass]} * row_bytes +
                     (input * kRowBytes + chunk * kChunkBytes));
    }
    if (kBytes && (2 * kTokens == kTiledThreads || threadIdx.x < 2 * kTokens)) {
      const uint32_t source = sources_.of_scales;
      const int half = threadIdx.x % 2;
      copy_word_async(to.token_scales + threadIdx.x,
                      bytes_.scales + ((input * x_.rows + source) * 2 + half), true);
      if (kHasRuns && index % kRunTiles == 0)
        copy_async(run().means.at(threadIdx.x / 2, half),
                   bytes_.means + (source * bytes_.means_stride() + input * kTileSteps + 8 * half));
    }
    commit_copies();
  }

  // The same rows from a multiple of 16 on, which leaves the swizzle as it is. Addresses are then a
  // lane's own part and a constant.
  template <int kSize>
  GPU_INLINE static SharedTile<kSize> from_row(SharedTile<kSize> tile, int row) {
    return {tile.data + row * kSize};
  }

  // Where a lane puts a value of its strip, `offset` bytes into the row.
  template <int kSize>
  GPU_INLINE static uint8_t* place(SharedTile<kSize> tile, unsigned side, unsigned offset,
                                   unsigned own_offset) {
    const unsigned even = threadIdx.x / 4 * 2;
    const unsigned own = even * kSize + tile.swizzle(even) * kChunkBytes + own_offset;
    return tile.data + side * kSize + (own ^ offset ^ tile.swizzle(side) * kChunkBytes);
  }

  GPU_INLINE void unpack(Tile& tile, unsigned index) const {
    tile.expand(segment_);
    const auto put = [&](int side, int chunk, uint32_t word) {
      store(place(stage(index).weights, side, chunk * kChunkBytes, threadIdx.x % 4 * 4), word);
    };
#pragma unroll
    for (int side = 0; side < 2; ++side) {
#pragma unroll
      for (int step = 0; step < kTileSteps; ++step) {
        if constexpr (kBytes) {
          put(side, step, tile.levels(step, side, segment_));
        } else {
          put(side, 2 * step, tile.halves(step, side, 0, segment_));
          put(side, 2 * step + 1, tile.halves(step, side, 1, segment_));
        }
      }
    }
    if constexpr (kBytes) unpack_factors(tile, index);
  }

  // Each of a row's four lanes takes one step.
  GPU_INLINE static void unpack_factors(const Tile& tile, unsigned index) {
    const unsigned step = threadIdx.x % 4;
    float scales[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      Affine own = tile.affine(0, side);
#pragma unroll
      for (int first = Tile::kScaleSteps; first < kTileSteps; first += Tile::kScaleSteps) {
        const Affine later = tile.affine(first, side);
        own = {step >= first ? later.scale : own.scale, step >= first ? later.offset : own.offset};
      }
      scales[side] = __half2float(own.scale);
      if constexpr (kHasRuns) put_offset(index, side, __hmul(own.offset, __float2half(kStepCols)));
    }
    if (step % Tile::kScaleSteps == 0)
      store(
          stage(index).weight_scales + step / Tile::kScaleSteps * kPanelRows + threadIdx.x / 4 * 2,
          float4{scales[0], -kBias * scales[0], scales[1], -kBias * scales[1]});
  }

  GPU_INLINE static void put_offset(unsigned index, int side, __half offset) {
    store(place(run().offsets, side, index % kRunTiles * kTileSteps * 2, threadIdx.x % 4 * 2),
          bits_as<uint16_t>(offset));
  }

  template <int kSize>
  GPU_INLINE void multiply_halves(SharedTile<kSize> rows, SharedTile<kSize> tokens) {
#pragma unroll 2
    for (int chunk = 0; chunk < kSize / kChunkBytes; chunk += 2) {
      Fragment right[kRowFragments];
#pragma unroll
      for (int i = 0; i < kRowFragments; ++i)
        right[i] = MmaTraits::load_right(from_row(rows, Results::row(i)), 0, chunk);
#pragma unroll
      for (int j = 0; j < kTokenFragments; ++j) {
        const Fragment left = MmaTraits::load_left(from_row(tokens, Results::token(j)), 0, chunk);
#pragma unroll
        for (int i = 0; i < kRowFragments; ++i) MmaTraits::multiply(sums_.of[i][j], left, right[i]);
      }
    }
  }

  GPU_INLINE void multiply_bytes(const Stage& from) {
#pragma unroll 1
    for (int group = 0; group < kTileSteps / 2; ++group) {
      Fragment weights[kRowFragments];
#pragma unroll
      for (int i = 0; i < kRowFragments; ++i)
        weights[i] = MmaTraits::load_right(from_row(from.weights, Results::row(i)), 0, 2 * group);
#pragma unroll
      for (int part = 0; part < kRowScales / 2; ++part) multiply_part(from, group, part, weights);
    }
  }

  // The steps of a group that share a scale.
  GPU_INLINE void multiply_part(const Stage& from, int group, int part,
                                const Fragment (&weights)[kRowFragments]) {
    const float2* scales = from.weight_scales + (group * kRowScales / 2 + part) * kPanelRows;
    float2 of_row[kRowFragments][kLaneSums];
#pragma unroll
    for (int n = 0; n < kRowFragments * kLaneSums; n += 2) {
      const int i = n / kLaneSums, e = n % kLaneSums;
      const auto two = load<float4>(scales + Results::row(i) + MmaTraits::col(e));
      of_row[i][e] = {two.x, two.y};
      of_row[i][e + 1] = {two.z, two.w};
    }
#pragma unroll
    for (int j = 0; j < kTokenFragments; ++j) {
      const Fragment tokens =
          MmaTraits::load_left(from_row(from.tokens, Results::token(j)), 0, 2 * group);
#pragma unroll
      for (int i = 0; i < kRowFragments; ++i) {
        Sums<int> dots;
#pragma unroll
        for (int& dot : dots.at) dot = kBiasBits;
        if constexpr (Tile::kScaleSteps == 2)
          MmaTraits::multiply_bytes(dots, tokens, weights[i]);
        else
          MmaTraits::multiply_chunk(dots, tokens, weights[i], part);
        add_scaled(dots, of_row[i], from.token_scales + 2 * Results::token(j) + group,
                   sums_.of[i][j]);
      }
    }
  }

  GPU_INLINE static void add_scaled(const Sums<int>& dots, const float2 (&of_row)[kLaneSums],
                                    const float* of_token, Sums<float>& sums) {
#pragma unroll
    for (int e = 0; e < kLaneSums; ++e) {
      // An f16 scale times kBias is exact, so this FMA gives scale * dot with one rounding.
      const float scaled = fmaf(bits_as<float>(dots.at[e]), of_row[e].x, of_row[e].y);
      sums.at[e] = fmaf(scaled, of_token[2 * MmaTraits::row(e)], sums.at[e]);
    }
#pragma unroll
    for (float& sum : sums.at) sum = pinned(sum);
  }

  const HalfRows& x_;
  const ByteRows& bytes_;
  const Segment& segment_;
  const Sources& sources_;
  Results& sums_;
};

// HIP reads the second bound as waves on each SIMD.
#ifdef TESSERA_HIP
// A call that clang leaves in would put the arguments in scratch memory.
#define TILED_BOUNDS(blocks) __launch_bounds__(kTiledThreads) __attribute__((flatten))
#else
#define TILED_BOUNDS(blocks) __launch_bounds__(kTiledThreads, blocks)
#endif

template <class MmaTraits, bool kBytes, int kTokens>
__global__ void TILED_BOUNDS(kTokens == kSmallTileTokens ? 3 : 2)
    tiled_kernel(HalfRows x, ByteRows bytes, Segment segment, Output out, Grouping groups) {
  const ExpertTile expert_tile = expert_tile_at<kTokens>(groups, x, blockIdx.x);
  if (expert_tile.first == expert_tile.end) return;
  const TiledSources<kBytes, kTokens> sources(groups, expert_tile);
  const uint8_t* strip = segment.strip(expert_tile.expert * segment.strips() +
                                       blockIdx.y * (kPanelRows / kTileRows) + warp_id());
  const int first_tile = segment.input_tile(blockIdx.y);
  TiledSums<MmaTraits, kTokens> sums;
  with_tile(segment.layout, [&](auto tag) GPU_INLINE_LAMBDA {
    using Tile = typename decltype(tag)::Type;
    if constexpr (Tile::kQuantised || !kBytes)
      TiledGemm<MmaTraits, Tile, kBytes, kTokens>(x, bytes, segment, sources, sums)
          .compute(strip, first_tile);
  });
  sums.finish(row_scales_of(groups, x, expert_tile), segment, out, expert_tile.first);
}

template <class MmaTraits, bool kBytes, int kTokens>
void launch_tiled(Stream& stream, const Gemm& gemm, const Grouping& groups, const ByteRows& bytes,
                  const Segment& segment) {
  const int shared_bytes = with_tile(segment.layout, [&](auto tag) {
    using Block = TiledGemm<MmaTraits, typename decltype(tag)::Type, kBytes, kTokens>;
    static_assert(Block::kSharedBytes <= MmaTraits::kSharedBytes);
    return Block::kSharedBytes;
  });
  const dim3 blocks(count_expert_tiles<kTokens>(groups, gemm.x), segment.panels());
  stream.launch(tiled_kernel<MmaTraits, kBytes, kTokens>, {blocks, kTiledThreads, shared_bytes},
                gemm.x, bytes, segment, gemm.out, groups);
}

template <class MmaTraits>
void grouped_tiled(Stream& stream, const Gemm& gemm, const Grouping& groups) {
  constexpr int kLarge = MmaTraits::kGemmTokens, kSmall = kSmallTileTokens;
  launch_tiles(stream, gemm, groups,
               {launch_tiled<MmaTraits, false, kSmall>, launch_tiled<MmaTraits, false, kLarge>,
                launch_tiled<MmaTraits, true, kSmall>, launch_tiled<MmaTraits, true, kLarge>});
}

template <class MmaTraits>
void gemm_tiled(Stream& stream, const Gemm& gemm) {
  grouped_tiled<MmaTraits>(stream, gemm, {});
}

}  // namespace tessera::gpu
