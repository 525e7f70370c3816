// The `Dots` of strip_dots.cuh for RDNA 3 and 4, on v_dot2_f32_f16.
#pragma once

#include "kernels/arch/hip/wmma.cuh"
#include "kernels/gemm/gpu/strip_dots.cuh"

namespace tessera::gpu {

struct HalfDots {
  const Segment& segment;
  BoostWords boost;

  GPU_INLINE explicit HalfDots(const Segment& weights)
      : segment(weights), boost(BoostWords::of(weights.boost)) {}

  template <class Tile>
  GPU_INLINE Words<4> weights(const Tile& tile, int step) const {
    return tile.boosted_fragment(step, segment, boost);
  }
  GPU_INLINE float unit() const { return segment.boost.unit; }

  GPU_INLINE static float add(uint32_t weights, uint32_t values, float sum) {
    return amd::dot2(weights, values, sum);
  }
};

}  // namespace tessera::gpu
