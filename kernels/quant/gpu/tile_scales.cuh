// The schemes of a tile's scales. Each has, for a pair of rows, an Own in the tile and kShared
// words in the slab; affine() gives (scale, offset), which hold for kSteps steps.
#pragma once

#include "kernels/quant/blocks.h"
#include "kernels/quant/gpu/tile_codes.cuh"

namespace tessera::gpu {

struct Affine {
  __half scale, offset;
};

GPU_INLINE Affine as_affine(__half2 pair) { return {__low2half(pair), __high2half(pair)}; }
GPU_INLINE Affine side_of(__half2 scales, int side) {
  return {side == 0 ? __low2half(scales) : __high2half(scales), __half{}};
}

// Q2_0: an f16 scale for a tile's row.
struct RowScales {
  using Own = Words<1>;
  static constexpr int kShared = 0, kSteps = 2;
  static constexpr bool kHasOffset = false;

  GPU_INLINE static Affine affine(const uint32_t* own, const uint32_t*, int, int side) {
    return side_of(bits_as<__half2>(own[0]), side);
  }
  GPU_INLINE static void set(uint32_t* own, uint32_t*, int, int side, const Group& g, int) {
    own[0] |= uint32_t{to_half(g.d)} << (16 * side);
  }
};

// An f16 scale for 32 weights.
struct HalfScales {
  using Own = Words<2>;
  static constexpr int kShared = 0, kSteps = 2;
  static constexpr bool kHasOffset = false;

  GPU_INLINE static Affine affine(const uint32_t* own, const uint32_t*, int step, int side) {
    return side_of(bits_as<__half2>(own[step / 2]), side);
  }
  GPU_INLINE static void set(uint32_t* own, uint32_t*, int step, int side, const Group& g, int) {
    own[step / 2] |= uint32_t{to_half(g.d * g.scale[0])} << (16 * side);
  }
};

// An f16 scale and offset for 32 weights. The offset absorbs the format's zero.
struct HalfScalesAndOffsets {
  using Own = Words<4>;
  static constexpr int kShared = 0, kSteps = 2;
  static constexpr bool kHasOffset = true;

  GPU_INLINE static Affine affine(const uint32_t* own, const uint32_t*, int step, int side) {
    return as_affine(bits_as<__half2>(own[step / 2 * 2 + side]));
  }
  GPU_INLINE static void set(uint32_t* own, uint32_t*, int step, int side, const Group& g,
                             int zero) {
    const float scale = g.d * g.scale[0];
    own[step / 2 * 2 + side] = pack_halves(scale, -g.dmin * g.min[0] - scale * zero);
  }
};

// Q4_K: a byte each for the scale and minimum of 32 weights.
struct ByteScalesAndMins {
  using Own = Words<2>;
  static constexpr int kShared = 2, kSteps = 2;
  static constexpr bool kHasOffset = true;

  GPU_INLINE static Affine affine(const uint32_t* own, const uint32_t* shared, int step, int side) {
    const __half2 small = minus(biased_halves(own[step / 2], 2 * side, 2 * side + 1), 1024);
    return as_affine(__hmul2(small, bits_as<__half2>(shared[side])));
  }
  GPU_INLINE static void set(uint32_t* own, uint32_t* shared, int step, int side, const Group& g,
                             int) {
    own[step / 2] |= static_cast<uint32_t>(g.scale[0] | g.min[0] << 8) << (16 * side);
    shared[side] = pack_halves(g.d, -g.dmin);
  }
};

// Q3_K and Q6_K: a signed byte for the scale of 16 weights.
struct SignedByteScales {
  using Own = Words<2>;
  static constexpr int kShared = 1, kSteps = 1;
  static constexpr bool kHasOffset = false;

  GPU_INLINE static Affine affine(const uint32_t* own, const uint32_t* shared, int step, int side) {
    const int first = step % 2 * 2;
    const __half2 small = minus(biased_halves(own[step / 2], first, first + 1), 1024 + 128);
    return side_of(__hmul2(small, bits_as<__half2>(shared[0])), side);
  }
  GPU_INLINE static void set(uint32_t* own, uint32_t* shared, int step, int side, const Group& g,
                             int) {
    own[step / 2] |= static_cast<uint32_t>(g.scale[step % 2] + 128) << (step % 2 * 16 + 8 * side);
    shared[0] |= uint32_t{to_half(g.d)} << (16 * side);
  }
};

// Q2_K: a nibble each for the scale and minimum of 16 weights.
struct NibbleScalesAndMins {
  using Own = Words<2>;
  static constexpr int kShared = 2, kSteps = 1;
  static constexpr bool kHasOffset = true;

  GPU_INLINE static Affine affine(const uint32_t* own, const uint32_t* shared, int step, int side) {
    return as_affine(
        __hmul2(fields_as_halves<4>(own[side], 4 * step, 0), bits_as<__half2>(shared[side])));
  }
  GPU_INLINE static void set(uint32_t* own, uint32_t* shared, int step, int side, const Group& g,
                             int) {
    own[side] |= static_cast<uint32_t>(g.scale[step % 2] | g.min[step % 2] << 16) << (4 * step);
    shared[side] = pack_halves(g.d, -g.dmin);
  }
};

// The IQ formats: a nibble n for the scale of 32 weights, which is d (2n + 1) / 2^kShift. The slab
// keeps the file's d, which could underflow if it were divided.
template <int kShift>
struct OddNibbleScales {
  struct Own {
    uint16_t at[1];
  };
  static constexpr int kShared = 1, kSteps = 2;
  static constexpr bool kHasOffset = false;

  GPU_INLINE static Affine affine(const uint16_t* own, const uint32_t* shared, int step, int side) {
    // The last bit of the mantissa of 2048 counts twos.
    const uint32_t biased = and_or(permute_bytes(own[0], 0, 0x4140) >> (step / 2 * 4), 0x000f000f,
                                   0x00010001U * (0x6800 - 0x400 * kShift));
    const __half2 odd = minus(bits_as<__half2>(biased), 2047.0F / (1 << kShift));
    return side_of(__hmul2(odd, bits_as<__half2>(shared[0])), side);
  }
  GPU_INLINE static void set(uint16_t* own, uint32_t* shared, int step, int side, const Group& g,
                             int) {
    own[0] |= g.scale[step % 2] / 2 << (step / 2 * 4 + 8 * side);
    shared[0] |= uint32_t{to_half(g.d * (1 << kShift))} << (16 * side);
  }
};

// The same for 16 weights: a plane for the even steps and one for the odd. IQ1_S has one for both.
struct OddNibblePlanes {
  using Plane = OddNibbleScales<3>;
  struct Own {
    uint16_t at[2];
  };
  static constexpr int kShared = 1, kSteps = 1;
  static constexpr bool kHasOffset = false;
  static constexpr int kPlaneBytes = kTileRows / 2 * sizeof(Plane::Own);
  static constexpr int bytes(TensorType type) {
    return (type == TensorType::IQ1_S ? 1 : 2) * kPlaneBytes;
  }

  GPU_INLINE static Affine affine(const uint16_t* own, const uint32_t* shared, int step, int side) {
    return Plane::affine(own + step % 2, shared, step, side);
  }
  GPU_INLINE static void set(uint16_t* own, uint32_t* shared, int step, int side, const Group& g,
                             int zero) {
    Plane::set(own + step % 2, shared, step, side, g, zero);
  }
};

// ROCmFP: half an unsigned E4M3 number for the scale of 16 weights. Its seven bits, at the top of
// an f16's mantissa and above, are 2^-7 times that. An odd step's wait below the even one's.
struct Fp8Scales {
  using Own = Words<2>;
  static constexpr int kShared = 0, kSteps = 1;
  static constexpr bool kHasOffset = false;

  GPU_INLINE static Affine affine(const uint32_t* own, const uint32_t*, int step, int side) {
    const uint32_t small = own[step / 2] << (step % 2 * 7) & 0x3f803f80;
    return side_of(__hmul2(bits_as<__half2>(small), __float2half2_rn(128)), side);
  }
  GPU_INLINE static void set(uint32_t* own, uint32_t*, int step, int side, const Group& g, int) {
    own[step / 2] |= formats::fp8_byte(g.scale[step % 2]) << (16 * side + 7 - step % 2 * 7);
  }
};

}  // namespace tessera::gpu
