// The decode GEMM on dot-product instructions, with int8 activations. `MmaTraits::dot4(a, b, c)`
// adds the products of four signed bytes to c.
//
// Work      As in gemm_strip.cuh, with 1, 4 or 8 tokens for each pass over the weights. The blocks
//           of one strip run side by side, so later passes find it in the cache.
// Numerics  Each lane scales its own integer sums, which a matrix instruction cannot reproduce. So
//           this kernel serves every width.
// Roofline  Bound by memory for a few tokens. Beyond them, time grows with their number.
#pragma once

#include "kernels/gemm/gpu/gemm_strip.cuh"

namespace tessera::gpu {

template <class MmaTraits, class Tile, int kTokens>
__global__ void __launch_bounds__(kStripWarps* kWarp)
    dot_strip_kernel(HalfRows x, ByteRows bytes, Segment segment, Output out) {
  multiply_strip<Tile, kTokens>(x, segment, out, {}, [&](const Tile& tile, int index, int token) {
    const int8_t* quads = bytes.values + static_cast<size_t>(token) * bytes.stride +
                          index * kTileCols + lane_id() % 4 * 4;
    const auto scales = load<float2>(bytes.scales + (index * bytes.rows + token) * 2);
    // Each of a row's four lanes takes the offset's term for one step.
    const int own_step = lane_id() % 4;
    const float total =
        kStepCols *
        from_half(bytes.means[token * bytes.means_stride() + index * kTileSteps + own_step]);
    float sums[2] = {};
#pragma unroll
    for (int first = 0; first < kTileSteps; first += Tile::kScaleSteps) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        int dot = 0;

#pragma unroll
        for (int step = first; step < first + Tile::kScaleSteps; ++step) {
          dot = MmaTraits::dot4(tile.levels(step, side, segment),
                                load<uint32_t>(quads + step * kStepCols), dot);
        }
        const Affine weight = tile.affine(first, side);
        const float scale = __half2float(weight.scale) * (first < 2 ? scales.x : scales.y);
        sums[side] = fmaf(scale, static_cast<float>(dot), sums[side]);
        if (Tile::kHasOffset && own_step / Tile::kScaleSteps == first / Tile::kScaleSteps)
          sums[side] = fmaf(__half2float(weight.offset), total, sums[side]);
      }
    }
    return float2{sums[0], sums[1]};
  });
}

template <class MmaTraits, int kTokens>
void launch_dot(Stream& stream, const Gemm& gemm, const ByteRows& bytes, const Segment& segment) {
  const Grid grid = strip_grid<kTokens>(gemm.x, segment);
  with_tile(segment.layout, [&](auto tag) {
    using Tile = typename decltype(tag)::Type;
    if constexpr (Tile::kQuantised)
      stream.launch(dot_strip_kernel<MmaTraits, Tile, kTokens>, grid, gemm.x, bytes, segment,
                    gemm.out);
    else
      stream.launch(float_strip_kernel<Tile, kTokens>, grid, gemm.x, segment, gemm.out, {});
  });
}

template <class MmaTraits>
void gemm_dot(Stream& stream, const Gemm& gemm) {
  if (gemm.segments.front().precise) return gemm_scalar(stream, gemm);
  stream.note("gemm/dot");
  normalise_source(stream, gemm);
  const ByteRows bytes = gemm.takes_bytes() ? quantise(stream, gemm.x) : ByteRows{};
  const auto launch = gemm.x.rows == 1   ? launch_dot<MmaTraits, 1>
                      : gemm.x.rows <= 4 ? launch_dot<MmaTraits, 4>
                                         : launch_dot<MmaTraits, 8>;
  for (const Segment& segment : gemm.segments) launch(stream, gemm, bytes, segment);
}

}  // namespace tessera::gpu
