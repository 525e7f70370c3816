// The product for a few tokens on dot-product instructions, with int8 activations. It suits cards
// whose matrix instruction would be mostly padding. `Unit::dot4(a, b, c)` adds the products of four
// signed bytes to c.
#pragma once

#include "kernels/gemm/gpu/gemm_strip.cuh"

namespace tessera::gpu {

template <class Unit, class Tile, int kTokens>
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
          dot = Unit::dot4(tile.levels(step, side, segment),
                           load<uint32_t>(quads + step * kStepCols), dot);
        }
        const Affine weight = tile.affine(first, side);
        sums[side] += __half2float(weight.scale) * (first < 2 ? scales.x : scales.y) * dot;
        if (Tile::kHasOffset && own_step / Tile::kScaleSteps == first / Tile::kScaleSteps)
          sums[side] += __half2float(weight.offset) * total;
      }
    }
    return float2{sums[0], sums[1]};
  });
}

template <class Unit, int kTokens>
void launch_dot(Queue& queue, const Product& product, const ByteRows& bytes,
                const Segment& segment) {
  const Grid grid = strip_grid<kTokens>(product.x, segment);
  with_tile(segment.layout, [&](auto tag) {
    using Tile = typename decltype(tag)::Type;
    if constexpr (Tile::kQuantised)
      queue.launch(dot_strip_kernel<Unit, Tile, kTokens>, grid, product.x, bytes, segment,
                   product.out);
    else
      queue.launch(float_strip_kernel<Tile, kTokens>, grid, product.x, segment, product.out, {});
  });
}

template <class Unit>
void linear_dot(Queue& queue, const Product& product) {
  if (product.segments.front().precise) return linear_scalar(queue, product);
  queue.note("linear/dot");
  normalise_source(queue, product);
  const ByteRows bytes = product.takes_bytes() ? quantise(queue, product.x) : ByteRows{};
  for (const Segment& segment : product.segments)
    (product.x.rows == 1 ? launch_dot<Unit, 1> : launch_dot<Unit, 4>)(queue, product, bytes,
                                                                      segment);
}

}  // namespace tessera::gpu
