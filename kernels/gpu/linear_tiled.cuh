// The product for many tokens on the matrix units of consumer cards, NVIDIA's and AMD's.
//
// Work      One block for 128 rows and kTokens tokens, 64 columns at a time, double-buffered. Each
//           warp unpacks one strip's next tile into shared memory while activations arrive by
//           asynchronous copy, then multiplies 32 rows by half of the tokens.
// Numerics  Quantised weights meet int8 activations, and each group's exact integer sum is scaled
//           into f32. F16 weights meet f16 activations.
// Roofline  Scaling costs two or three FMAs for each sum of 32 products. On an H100 that, not the
//           matrix unit, is the limit: about 500 TOP/s.
#pragma once

#include "kernels/gpu/epilogue.cuh"
#include "kernels/gpu/fragments.cuh"
#include "kernels/gpu/tiles.cuh"

namespace tessera::gpu {

template <class Unit, class Tile, int kTokens>
class TiledProduct {
 public:
  static constexpr int kThreads = kPanelRows / kTileRows * kWarp;
  static constexpr int kRowBytes = Tile::kQuantised ? kTileCols : 2 * kTileCols;
  static constexpr int kFactorBytes = Tile::kQuantised ? kTileSteps * sizeof(float2) : 0;
  static constexpr int kStageBytes = (kPanelRows + kTokens) * (kRowBytes + kFactorBytes);

  GPU_INLINE TiledProduct(const HalfRows& x, const ByteRows& bytes, const Segment& segment)
      : x_(x), bytes_(bytes), segment_(segment) {}

  GPU_INLINE void run(const Output& out) {
    const uint8_t* strip = segment_.strip(blockIdx.y * (kPanelRows / kTileRows) + warp_id());
    Tile tile;
    tile.read(strip, 0, lane_id());
    begin_kernel();
    copy_tokens(stage(0), 0);
    unpack(tile, stage(0));
    for (int index = 0; index < segment_.col_tiles; ++index) {
      await_copies<0>();
      __syncthreads();
      const bool more = index + 1 < segment_.col_tiles;
      if (more) {
        copy_tokens(stage(index + 1), index + 1);
        tile.read(strip, index + 1, lane_id());
      }
      multiply(stage(index));
      if (more) unpack(tile, stage(index + 1));
    }
    finish(out);
  }

 private:
  static constexpr int kRowFragments = 2;
  static constexpr int kTokenFragments = kTokens / 2 / kFragmentRows;
  // An integer sum that starts from these bits is also the float kBias + sum, with no conversion.
  static constexpr int kBiasBits = 0x4b400000;
  static constexpr float kBias = 0x1.8p23F;

  struct Stage {
    SharedTile<kRowBytes> weights, tokens;
    float2* weight_factors;  // [step, row] (scale, offset)
    float2* token_factors;   // [token, step] (scale, scale * sum)
  };

  GPU_INLINE static Stage stage(int index) {
    uint8_t* start = dynamic_shared() + index % 2 * kStageBytes;
    auto* factors = reinterpret_cast<float2*>(start + (kPanelRows + kTokens) * kRowBytes);
    return {{start}, {start + kPanelRows * kRowBytes}, factors, factors + kTileSteps * kPanelRows};
  }

  GPU_INLINE static int warp_row(int i) {
    return (warp_id() / 2 * kRowFragments + i) * kFragmentRows;
  }
  GPU_INLINE static int warp_token(int j) {
    return (warp_id() % 2 * kTokenFragments + j) * kFragmentRows;
  }
  GPU_INLINE size_t token(int offset) const {
    return min(static_cast<int>(blockIdx.x) * kTokens + offset, x_.rows - 1);
  }

  GPU_INLINE void copy_tokens(const Stage& to, int index) const {
    constexpr int kChunks = kRowBytes / kChunkBytes;
    const auto* values = Tile::kQuantised ? reinterpret_cast<const uint8_t*>(bytes_.values)
                                          : reinterpret_cast<const uint8_t*>(x_.values);
    const int row_bytes = segment_.col_tiles * kRowBytes;
#pragma unroll
    for (int first = 0; first < kTokens * kChunks; first += kThreads) {
      const int item = first + threadIdx.x;
      if (kTokens * kChunks % kThreads != 0 && item >= kTokens * kChunks) break;
      copy_async(to.tokens.at(item / kChunks, item % kChunks),
                 values + token(item / kChunks) * row_bytes + index * kRowBytes +
                     item % kChunks * kChunkBytes);
    }
    if (Tile::kQuantised && threadIdx.x < 2 * kTokens)
      copy_async(to.token_factors + 2 * threadIdx.x,
                 bytes_.factors +
                     (static_cast<size_t>(index) * x_.rows + token(threadIdx.x / 2)) * 8 +
                     threadIdx.x % 2 * 4);
    commit_copies();
  }

  GPU_INLINE void unpack(const Tile& tile, const Stage& to) const {
    const int quad = lane_id() % 4;
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int row = warp_id() * kTileRows + lane_id() / 4 * 2 + side;
        if constexpr (Tile::kQuantised) {
          store(to.weights.at(row, step) + 4 * quad, tile.levels(step, side, segment_));
          if (step % Tile::kScaleSteps == 0 && quad == step) {
            const Affine affine = tile.affine(step, side);
            to.weight_factors[step * kPanelRows + row] = {__half2float(affine.scale),
                                                          __half2float(affine.offset)};
          }
        } else {
          store(to.weights.at(row, 2 * step) + 4 * quad, tile.halves(step, side, 0, segment_));
          store(to.weights.at(row, 2 * step + 1) + 4 * quad, tile.halves(step, side, 1, segment_));
        }
      }
    }
  }

  GPU_INLINE void multiply(const Stage& from) {
#pragma unroll
    for (int chunk = 0; chunk < kRowBytes / kChunkBytes; chunk += 2) {
      typename Unit::Fragment tokens[kTokenFragments];
#pragma unroll
      for (int j = 0; j < kTokenFragments; ++j)
        tokens[j] = Unit::load_left(from.tokens, warp_token(j), chunk);
#pragma unroll
      for (int i = 0; i < kRowFragments; ++i) {
        const auto weights = Unit::load_right(from.weights, warp_row(i), chunk);
        if constexpr (Tile::kQuantised) {
#pragma unroll
          for (int step = chunk; step < chunk + 2; step += Tile::kScaleSteps)
            multiply_group(from, step, i, tokens, weights);
        } else {
#pragma unroll
          for (int j = 0; j < kTokenFragments; ++j) Unit::multiply(sums_[i][j], tokens[j], weights);
        }
      }
    }
  }

  // The steps from `step` on that share a scale, for the warp's row fragment i.
  GPU_INLINE void multiply_group(const Stage& from, int step, int i,
                                 const typename Unit::Fragment (&tokens)[kTokenFragments],
                                 const typename Unit::Fragment& weights) {
    float2 weight[kLaneSums];
#pragma unroll
    for (int e = 0; e < kLaneSums; e += 2) {
      const auto two =
          load<float4>(from.weight_factors + step * kPanelRows + warp_row(i) + Unit::col(e));
      weight[e] = {two.x, two.y};
      weight[e + 1] = {two.z, two.w};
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
        const auto two = load<float4>(from.token_factors +
                                      (warp_token(j) + Unit::row(e)) * kTileSteps + step / 2 * 2);
        const float total = Tile::kScaleSteps == 2 ? two.y + two.w : step % 2 == 0 ? two.y : two.w;
        // An f16 scale times kBias is exact, so this FMA gives scale * dot with one rounding.
        const float scaled = fmaf(bits_as<float>(dots.at[e]), weight[e].x, -kBias * weight[e].x);
        float& sum = sums_[i][j].at[e];
        sum = fmaf(scaled, two.x, sum);
        if constexpr (Tile::kHasOffset) sum = fmaf(weight[e].y, total, sum);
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
      const Place origin{static_cast<int>(blockIdx.x) * kTokens + warp_token(j) + Unit::row(0),
                         static_cast<int>(blockIdx.y) * kPanelRows + warp_row(0) + Unit::col(0)};
      emit(x_, segment_, out, pairs, origin, [](int n) {
        const int e = n % kPairs * 2;
        return Place{Unit::row(e) - Unit::row(0),
                     n / kPairs * kFragmentRows + Unit::col(e) - Unit::col(0)};
      });
    }
  }

  const HalfRows& x_;
  const ByteRows& bytes_;
  const Segment& segment_;
  Sums<float> sums_[kRowFragments][kTokenFragments] = {};
};

template <class Unit, class Tile, int kTokens>
__global__ void __launch_bounds__(kPanelRows / kTileRows * kWarp)
    tiled_kernel(HalfRows x, ByteRows bytes, Segment segment, Output out) {
  TiledProduct<Unit, Tile, kTokens>(x, bytes, segment).run(out);
}

template <class Unit, int kTokens>
void launch_tiled(Queue& queue, const Product& product, const ByteRows& bytes,
                  const Segment& segment) {
  with_tile(segment.layout, [&](auto tag) {
    using Tile = typename decltype(tag)::Type;
    using Block = TiledProduct<Unit, Tile, kTokens>;
    static_assert(2 * Block::kStageBytes <= 64 << 10);
    const dim3 blocks(ceil_div(product.x.rows, kTokens), segment.panels());
    queue.launch(tiled_kernel<Unit, Tile, kTokens>,
                 {blocks, Block::kThreads, 2 * Block::kStageBytes}, product.x, bytes, segment,
                 product.out);
  });
}

template <class Unit>
void linear_tiled(Queue& queue, const Product& product) {
  queue.note(product.quantised() ? "linear/int8-mma" : "linear/f16-mma");
  normalise_source(queue, product);
  const ByteRows bytes = product.quantised() ? quantise(queue, product.x) : ByteRows{};
  for (const Segment& segment : product.segments) {
    // Small tiles unpack each weight more often, but they fill the card.
    const bool fills = 2 * segment.panels() * (product.x.rows / 96) > queue.multiprocessors;
    (fills ? launch_tiled<Unit, Unit::kProductTokens> : launch_tiled<Unit, 32>)(queue, product,
                                                                                bytes, segment);
  }
}

}  // namespace tessera::gpu
