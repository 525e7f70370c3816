// The product for many tokens on the matrix units of consumer cards, NVIDIA's and AMD's.
//
// Work      One block for 128 rows and kTokens tokens, 64 columns at a time, double-buffered. Each
//           warp unpacks one strip's next tile into shared memory while activations arrive by
//           asynchronous copy, then multiplies 32 rows by half of the tokens.
// Numerics  Quantised weights meet int8 activations, and each group's exact integer sum is scaled
//           into f32. Offsets meet each step's mean activation in one f16 product for every four
//           tiles. F16 weights meet f16 activations.
// Roofline  Scaling costs two FMAs for each sum of 32 products, or of 16 in Q6_K. On an H100 that,
//           not the matrix unit, is the limit.
#pragma once

#include "kernels/gpu/epilogue.cuh"
#include "kernels/gpu/fragments.cuh"
#include "kernels/gpu/grouping.cuh"
#include "kernels/gpu/tiles.cuh"

namespace tessera::gpu {

template <class Unit, class Tile, int kTokens>
class TiledProduct {
 public:
  static constexpr int kThreads = kPanelRows / kTileRows * kWarp;
  static constexpr int kRowBytes = Tile::kQuantised ? kTileCols : 2 * kTileCols;
  static constexpr int kScaleBytes =
      kPanelRows * kTileSteps * sizeof(float2) + kTokens * 2 * sizeof(float);
  static constexpr int kStageBytes =
      (kPanelRows + kTokens) * kRowBytes + (Tile::kQuantised ? kScaleBytes : 0);
  static constexpr int kRunRowBytes = 2 * ByteRows::kMeansRun;
  static constexpr int kRunBytes = Tile::kHasOffset ? (kPanelRows + kTokens) * kRunRowBytes : 0;
  static constexpr int kSharedBytes = 2 * (kStageBytes + kRunBytes);

  GPU_INLINE TiledProduct(const HalfRows& x, const ByteRows& bytes, const Segment& segment,
                          const Grouping& groups, Bundle bundle)
      : x_(x),
        bytes_(bytes),
        segment_(segment),
        groups_(groups),
        bundle_(bundle),
        first_tile_(segment.input_tile(blockIdx.y)) {}

  GPU_INLINE void compute(const Output& out) {
    const uint8_t* strip = segment_.strip(bundle_.expert * segment_.strips() +
                                          blockIdx.y * (kPanelRows / kTileRows) + warp_id());
    Tile tile;
    tile.fetch(segment_, strip, 0, lane_id());
    begin_kernel();
    copy_tokens(0);
    unpack(tile, 0);
    for (int index = 0; index < segment_.col_tiles; ++index) {
      await_copies<0>();
      __syncthreads();
      const bool more = index + 1 < segment_.col_tiles;
      if (more) {
        copy_tokens(index + 1);
        tile.fetch(segment_, strip, index + 1, lane_id());
      }
      if constexpr (Tile::kQuantised)
        multiply_bytes(stage(index));
      else
        multiply_halves(stage(index).weights, stage(index).tokens);
      if (Tile::kHasOffset && (index % kRunTiles == kRunTiles - 1 || !more))
        multiply_halves(run(index).offsets, run(index).means);
      if (more) unpack(tile, index + 1);
    }
    finish(out);
  }

 private:
  using Fragment = typename Unit::Fragment;

  static constexpr int kRunTiles = ByteRows::kMeansRun / kTileSteps;
  static constexpr int kRowFragments = 2;
  static constexpr int kTokenFragments = kTokens / 2 / kFragmentRows;
  // An integer sum that starts from these bits is also the float kBias + sum, with no conversion.
  static constexpr int kBiasBits = 0x4b400000;
  static constexpr float kBias = 0x1.8p23F;

  struct Stage {
    SharedTile<kRowBytes> weights, tokens;
    float2* weight_scales;  // [step, row] (scale, -kBias * scale)
    float* token_scales;    // [token, group]
  };

  // The offsets' term for kRunTiles tiles, with one column for each step.
  struct Run {
    SharedTile<kRunRowBytes> offsets, means;
  };

  GPU_INLINE static Stage stage(int index) {
    uint8_t* start = dynamic_shared() + index % 2 * kStageBytes;
    auto* scales = reinterpret_cast<float2*>(start + (kPanelRows + kTokens) * kRowBytes);
    return {{start},
            {start + kPanelRows * kRowBytes},
            scales,
            reinterpret_cast<float*>(scales + kTileSteps * kPanelRows)};
  }

  GPU_INLINE static Run run(int index) {
    uint8_t* start = dynamic_shared() + 2 * kStageBytes + index / kRunTiles % 2 * kRunBytes;
    return {{start}, {start + kPanelRows * kRunRowBytes}};
  }

  GPU_INLINE static int warp_row(int i) {
    return (warp_id() / 2 * kRowFragments + i) * kFragmentRows;
  }
  GPU_INLINE static int warp_token(int j) {
    return (warp_id() % 2 * kTokenFragments + j) * kFragmentRows;
  }
  GPU_INLINE size_t token(int offset) const {
    return groups_.source(min(bundle_.first + offset, bundle_.end - 1));
  }

  GPU_INLINE void copy_tokens(int index) const {
    const Stage to = stage(index);
    constexpr int kChunks = kRowBytes / kChunkBytes;
    const auto* values = Tile::kQuantised ? reinterpret_cast<const uint8_t*>(bytes_.values)
                                          : reinterpret_cast<const uint8_t*>(x_.values);
    const int row_bytes = x_.stride * (kRowBytes / kTileCols);
    const int input = first_tile_ + index;
#pragma unroll
    for (int first = 0; first < kTokens * kChunks; first += kThreads) {
      const int item = first + threadIdx.x;
      if (kTokens * kChunks % kThreads != 0 && item >= kTokens * kChunks) break;
      copy_async(to.tokens.at(item / kChunks, item % kChunks),
                 values + token(item / kChunks) * row_bytes + input * kRowBytes +
                     item % kChunks * kChunkBytes);
    }
    if (Tile::kQuantised && threadIdx.x < 2 * kTokens) {
      const int own = threadIdx.x / 2;
      const int half = threadIdx.x % 2;
      copy_word_async(to.token_scales + threadIdx.x,
                      bytes_.scales + (input * x_.rows + token(own)) * 2 + half, true);
      if (Tile::kHasOffset && index % kRunTiles == 0)
        copy_async(
            run(index).means.at(own, half),
            bytes_.means + token(own) * bytes_.means_stride() + input * kTileSteps + 8 * half);
    }
    commit_copies();
  }

  GPU_INLINE void unpack(Tile& tile, int index) const {
    tile.expand(segment_);
    const Stage to = stage(index);
    const int quad = lane_id() % 4;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int row = warp_id() * kTileRows + lane_id() / 4 * 2 + side;
#pragma unroll
      for (int step = 0; step < kTileSteps; ++step) {
        if constexpr (Tile::kQuantised) {
          store(to.weights.at(row, step) + 4 * quad, tile.levels(step, side, segment_));
        } else {
          store(to.weights.at(row, 2 * step) + 4 * quad, tile.halves(step, side, 0, segment_));
          store(to.weights.at(row, 2 * step + 1) + 4 * quad, tile.halves(step, side, 1, segment_));
        }
      }
      if constexpr (Tile::kQuantised) unpack_factors(tile, index, row, side);
    }
  }

  // Each of a row's four lanes takes one step.
  GPU_INLINE static void unpack_factors(const Tile& tile, int index, int row, int side) {
    const int step = lane_id() % 4;
    Affine own = tile.affine(0, side);
#pragma unroll
    for (int first = Tile::kScaleSteps; first < kTileSteps; first += Tile::kScaleSteps) {
      const Affine later = tile.affine(first, side);
      own = {step >= first ? later.scale : own.scale, step >= first ? later.offset : own.offset};
    }
    const float scale = __half2float(own.scale);
    stage(index).weight_scales[step * kPanelRows + row] = {scale, -kBias * scale};
    if constexpr (Tile::kHasOffset) {
      const uint16_t offset = to_half(kStepCols * __half2float(own.offset));
      // A run's first tile fills all of its columns, so that none is NaN if the run ends early.
      const int place = index % kRunTiles;
#pragma unroll
      for (int i = 0; i < kRunTiles; ++i)
        if (place == 0 || place == i)
          store(run(index).offsets.at(row, i / 2) + 2 * (i % 2 * kTileSteps + step), offset);
    }
  }

  template <int kBytes>
  GPU_INLINE void multiply_halves(SharedTile<kBytes> rows, SharedTile<kBytes> tokens) {
#pragma unroll
    for (int chunk = 0; chunk < kBytes / kChunkBytes; chunk += 2) {
      Fragment right[kRowFragments];
#pragma unroll
      for (int i = 0; i < kRowFragments; ++i) right[i] = Unit::load_right(rows, warp_row(i), chunk);
#pragma unroll
      for (int j = 0; j < kTokenFragments; ++j) {
        const Fragment left = Unit::load_left(tokens, warp_token(j), chunk);
#pragma unroll
        for (int i = 0; i < kRowFragments; ++i) Unit::multiply(sums_[i][j], left, right[i]);
      }
    }
  }

  GPU_INLINE void multiply_bytes(const Stage& from) {
#pragma unroll
    for (int chunk = 0; chunk < kTileSteps; chunk += 2) {
      Fragment weights[kRowFragments], tokens[kTokenFragments];
#pragma unroll
      for (int i = 0; i < kRowFragments; ++i)
        weights[i] = Unit::load_right(from.weights, warp_row(i), chunk);
#pragma unroll
      for (int j = 0; j < kTokenFragments; ++j)
        tokens[j] = Unit::load_left(from.tokens, warp_token(j), chunk);
#pragma unroll
      for (int step = chunk; step < chunk + 2; step += Tile::kScaleSteps) {
#pragma unroll
        for (int i = 0; i < kRowFragments; ++i) multiply_group(from, step, i, tokens, weights[i]);
      }
    }
  }

  // The steps from `step` on that share a scale, for the warp's row fragment i.
  GPU_INLINE void multiply_group(const Stage& from, int step, int i,
                                 const Fragment (&tokens)[kTokenFragments],
                                 const Fragment& weights) {
    float2 of_row[kLaneSums];
#pragma unroll
    for (int e = 0; e < kLaneSums; e += 2) {
      const auto two =
          load<float4>(from.weight_scales + step * kPanelRows + warp_row(i) + Unit::col(e));
      of_row[e] = {two.x, two.y};
      of_row[e + 1] = {two.z, two.w};
    }
#pragma unroll
    for (int j = 0; j < kTokenFragments; ++j) {
      Sums<int> dots;
#pragma unroll
      for (int& dot : dots.at) dot = kBiasBits;
      if constexpr (Tile::kScaleSteps == 2)
        Unit::multiply_bytes(dots, tokens[j], weights);
      else
        Unit::multiply_chunk(dots, tokens[j], weights, step % 2);
#pragma unroll
      for (int e = 0; e < kLaneSums; ++e) {
        // An f16 scale times kBias is exact, so this FMA gives scale * dot with one rounding.
        const float scaled = fmaf(bits_as<float>(dots.at[e]), of_row[e].x, of_row[e].y);
        const float scale = from.token_scales[2 * (warp_token(j) + Unit::row(e)) + step / 2];
        sums_[i][j].at[e] = fmaf(scaled, scale, sums_[i][j].at[e]);
      }
#pragma unroll
      for (float& sum : sums_[i][j].at) sum = pinned(sum);
    }
  }

  GPU_INLINE void finish(const Output& out) const {
    constexpr int kPairs = kLaneSums / 2;
#pragma unroll
    for (int j = 0; j < kTokenFragments; ++j) {
      float2 pairs[kRowFragments * kPairs];
#pragma unroll
      for (int n = 0; n < kRowFragments * kPairs; ++n)
        pairs[n] = {sums_[n / kPairs][j].at[n % kPairs * 2],
                    sums_[n / kPairs][j].at[n % kPairs * 2 + 1]};
      const Place origin{bundle_.first + warp_token(j) + Unit::row(0),
                         static_cast<int>(blockIdx.y) * kPanelRows + warp_row(0) + Unit::col(0)};
      emit(units_of(groups_, x_, bundle_), segment_, out, pairs, origin, [](int n) {
        const int e = n % kPairs * 2;
        return Place{Unit::row(e) - Unit::row(0),
                     n / kPairs * kFragmentRows + Unit::col(e) - Unit::col(0)};
      });
    }
  }

  const HalfRows& x_;
  const ByteRows& bytes_;
  const Segment& segment_;
  const Grouping& groups_;
  const Bundle bundle_;
  const int first_tile_;  // Of the input.
  Sums<float> sums_[kRowFragments][kTokenFragments] = {};
};

template <class Unit, class Tile, int kTokens>
__global__ void __launch_bounds__(kPanelRows / kTileRows * kWarp)
    tiled_kernel(HalfRows x, ByteRows bytes, Segment segment, Output out, Grouping groups) {
  const Bundle bundle = bundle_at<kTokens>(groups, x, blockIdx.x);
  if (bundle.first == bundle.end) return;
  TiledProduct<Unit, Tile, kTokens>(x, bytes, segment, groups, bundle).compute(out);
}

template <class Unit, int kTokens>
void launch_tiled(Queue& queue, const Product& product, const Grouping& groups,
                  const ByteRows& bytes, const Segment& segment) {
  with_tile(segment.layout, [&](auto tag) {
    using Tile = typename decltype(tag)::Type;
    using Block = TiledProduct<Unit, Tile, kTokens>;
    static_assert(Block::kSharedBytes <= Unit::kSharedBytes);
    const dim3 blocks(count_bundles<kTokens>(groups, product.x), segment.panels());
    queue.launch(tiled_kernel<Unit, Tile, kTokens>, {blocks, Block::kThreads, Block::kSharedBytes},
                 product.x, bytes, segment, product.out, groups);
  });
}

template <class Unit>
void grouped_tiled(Queue& queue, const Product& product, const Grouping& groups) {
  queue.note(product.quantised() ? "linear/int8-mma" : "linear/f16-mma");
  normalise_source(queue, product);
  const ByteRows bytes = product.quantised() ? quantise(queue, product.x) : ByteRows{};
  for (const Segment& segment : product.segments) {
    // Small tiles unpack each weight more often, but they fill the card.
    const bool fills = 2 * segment.panels() * (product.x.rows / 96) > queue.multiprocessors;
    const bool wide = groups.bundles != nullptr ? groups.tokens > kNarrowTileTokens : fills;
    (wide ? launch_tiled<Unit, Unit::kProductTokens>
          : launch_tiled<Unit, kNarrowTileTokens>)(queue, product, groups, bytes, segment);
  }
}

template <class Unit>
void linear_tiled(Queue& queue, const Product& product) {
  grouped_tiled<Unit>(queue, product, {});
}

}  // namespace tessera::gpu
