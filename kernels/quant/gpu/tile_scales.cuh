// The schemes of a tile's scales. Each has, for a pair of rows, an Own in the tile and kShared
// words in the slab. factors() gives a side's (scale, offset) or, without offsets, both sides'
// scales. They hold for kSteps steps.
#pragma once

#include "kernels/quant/blocks.h"
#include "kernels/quant/gpu/tile_codes.cuh"

namespace tessera::gpu {

struct Affine {
  __half scale, offset;
};

// Leaves the factors as the file has them.
struct Unboosted {
  GPU_INLINE __half2 sides(__half2 scales) const { return scales; }
  GPU_INLINE __half2 scale_of(__half2 pair, int /*side*/) const { return pair; }
  GPU_INLINE __half2 offset_of(__half2 pair) const { return pair; }
  GPU_INLINE __half2 integers(__half2 biased, float bias) const { return minus(biased, bias); }
};

// A Boost in registers, as pairs of halves. A kernel makes it once, outside its loops.
struct BoostWords {
  uint32_t first_twice, second_twice, first_one, second_one, one_offset;

  GPU_INLINE static BoostWords of(const Boost& boost) {
    constexpr uint32_t kOne = 0x3c00;
    // Without the shuffles, the assembler would build the words again for every use.
    const auto word = [](uint32_t low, uint32_t high) { return shuffle_xor(low | high << 16, 1); };
    return {word(boost.first, boost.first), word(boost.second, boost.second),
            word(boost.first, kOne), word(boost.second, kOne), word(kOne, boost.offset)};
  }
};

// Applies a Boost, for codes that lie `places[side]` bits up in a subnormal half.
struct Boosted {
  BoostWords words;
  int places[2];

  GPU_INLINE __half2 sides(__half2 scales) const {
    return times(times(scales, words.first_twice),
                 words.second_twice - lowered(0) - (lowered(1) << 16));
  }
  // These three take a scale and an offset. The last also removes their bias, and is exact where
  // boosting a small factor of the offset would round it.
  GPU_INLINE __half2 scale_of(__half2 pair, int side) const {
    return times(times(pair, words.first_one), words.second_one - lowered(side));
  }
  GPU_INLINE __half2 offset_of(__half2 pair) const { return times(pair, words.one_offset); }
  GPU_INLINE __half2 integers(__half2 biased, float bias) const {
    return __hfma2(biased, bits_as<__half2>(words.one_offset), offset_of(__float2half2_rn(-bias)));
  }

 private:
  GPU_INLINE static __half2 times(__half2 a, uint32_t b) { return __hmul2(a, bits_as<__half2>(b)); }
  GPU_INLINE uint32_t lowered(int side) const { return places[side] << 10; }  // In the exponent.
};

// Q2_0: an f16 scale for a tile's row.
struct RowScales {
  using Own = Words<1>;
  static constexpr int kShared = 0, kSteps = 2;
  static constexpr bool kHasOffset = false;

  template <class Gain>
  GPU_INLINE static __half2 factors(const uint32_t* own, const uint32_t*, int, int, Gain gain) {
    return gain.sides(bits_as<__half2>(own[0]));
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

  template <class Gain>
  GPU_INLINE static __half2 factors(const uint32_t* own, const uint32_t*, int step, int,
                                    Gain gain) {
    return gain.sides(bits_as<__half2>(own[step / 2]));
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

  template <class Gain>
  GPU_INLINE static __half2 factors(const uint32_t* own, const uint32_t*, int step, int side,
                                    Gain gain) {
    return gain.offset_of(gain.scale_of(bits_as<__half2>(own[step / 2 * 2 + side]), side));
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

  template <class Gain>
  GPU_INLINE static __half2 factors(const uint32_t* own, const uint32_t* shared, int step, int side,
                                    Gain gain) {
    const __half2 small = gain.integers(biased_halves(own[step / 2], 2 * side, 2 * side + 1), 1024);
    return __hmul2(small, gain.scale_of(bits_as<__half2>(shared[side]), side));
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

  template <class Gain>
  GPU_INLINE static __half2 factors(const uint32_t* own, const uint32_t* shared, int step, int,
                                    Gain gain) {
    const int first = step % 2 * 2;
    const __half2 small = minus(biased_halves(own[step / 2], first, first + 1), 1024 + 128);
    return __hmul2(small, gain.sides(bits_as<__half2>(shared[0])));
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

  template <class Gain>
  GPU_INLINE static __half2 factors(const uint32_t* own, const uint32_t* shared, int step, int side,
                                    Gain gain) {
    const __half2 small =
        gain.integers(biased_fields<4>(own[side], 4 * step), field_bias(4 * step));
    return __hmul2(small, gain.scale_of(bits_as<__half2>(shared[side]), side));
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

  template <class Gain>
  GPU_INLINE static __half2 factors(const uint16_t* own, const uint32_t* shared, int step, int,
                                    Gain gain) {
    // The last bit of the mantissa of 2048 counts twos.
    const uint32_t biased = and_or(permute_bytes(own[0], 0, 0x4140) >> (step / 2 * 4), 0x000f000f,
                                   0x00010001U * (0x6800 - 0x400 * kShift));
    const __half2 odd = minus(bits_as<__half2>(biased), 2047.0F / (1 << kShift));
    return __hmul2(odd, gain.sides(bits_as<__half2>(shared[0])));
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

  template <class Gain>
  GPU_INLINE static __half2 factors(const uint16_t* own, const uint32_t* shared, int step, int side,
                                    Gain gain) {
    return Plane::factors(own + step % 2, shared, step, side, gain);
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

  template <class Gain>
  GPU_INLINE static __half2 factors(const uint32_t* own, const uint32_t*, int step, int,
                                    Gain gain) {
    const uint32_t small = own[step / 2] << (step % 2 * 7) & 0x3f803f80;
    return gain.sides(__hmul2(bits_as<__half2>(small), __float2half2_rn(128)));
  }
  GPU_INLINE static void set(uint32_t* own, uint32_t*, int step, int side, const Group& g, int) {
    own[step / 2] |= formats::fp8_byte(g.scale[step % 2]) << (16 * side + 7 - step % 2 * 7);
  }
};

}  // namespace tessera::gpu
