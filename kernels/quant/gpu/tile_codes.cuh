// The ways in which a lane keeps its 32 codes of a tile. tiles.cuh describes the order.
//
// Each reads and writes its planes, takes a quad with set(), and gives one back with codes().
#pragma once

#include "kernels/arch/gpu/intrinsics.cuh"
#include "kernels/quant/blocks.h"
#include "kernels/quant/gpu/matrix.h"

namespace tessera::gpu {

inline constexpr int kTileSteps = 4;
inline constexpr int kStepCols = 16;
inline constexpr uint32_t kTopBits = 0x80808080;  // Of a word's bytes.

// Byte `index` of a lane's quad is this column of its step.
GPU_INLINE int quad_column(int lane, int index) { return lane % 4 * 2 + index % 2 * 8 + index / 2; }

// The fields of kBits at bit `place` of both halves of a word, plus field_bias(). A field becomes
// part of a mantissa where it lies in its byte: that of 1024 or, higher up, of a smaller power of
// two.
template <int kBits>
GPU_INLINE __half2 biased_fields(uint32_t word, int place) {
  const int low = place % 8;
  return bits_as<__half2>(and_or(word >> (place - low), 0x00010001U * ((1 << kBits) - 1) << low,
                                 0x00010001U * (0x6400 - 0x400 * low)));
}
constexpr int field_bias(int place) { return 1024 >> place % 8; }

// The bits of `a` under the mask, and of `b` elsewhere.
GPU_INLINE uint32_t blend_bits(uint32_t mask, uint32_t a, uint32_t b) {
#ifdef TESSERA_HIP
  return (a & mask) | (b & ~mask);
#else
  asm("lop3.b32 %0, %0, %1, %2, 0xca;" : "+r"(mask) : "r"(a), "r"(b));
  return mask;
#endif
}

#ifndef TESSERA_HIP
// permute_bytes() by the low four nibbles of any word. The fourth bit of one asks for the top bit
// of the selected byte, eight times over.
GPU_INLINE uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t choices) {
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(choices) : "r"(low), "r"(high));
  return choices;
}
#endif

// The quads of both sides as an A operand of subnormal halves.
GPU_INLINE Words<4> as_halves(uint32_t even, uint32_t odd) {
  return {{even & 0x00ff00ff, odd & 0x00ff00ff, permute_bytes(even, 0, 0x4341),
           permute_bytes(odd, 0, 0x4341)}};
}

// Looks up the four nibbles in one half of a word, which must all be below 8. AMD's instruction
// wants a byte for each choice, so there the two sides share a lookup of the even and of the odd
// nibbles.
GPU_INLINE uint32_t select_quad(uint32_t low, uint32_t high, uint32_t nibbles, int side) {
#if defined(TESSERA_HIP) || defined(TESSERA_EMULATED)
  const uint32_t even = permute_by_bytes(low, high, nibbles & 0x07070707);
  const uint32_t odd = permute_by_bytes(low, high, nibbles >> 4 & 0x07070707);
  return permute_bytes(even, odd, side == 0 ? 0x5140 : 0x7362);
#else
  return select_bytes(low, high, nibbles >> (16 * side));
#endif
}

// Both sides' select_quad() as an A operand of subnormal halves.
GPU_INLINE Words<4> select_halves(uint32_t low, uint32_t high, uint32_t nibbles) {
#if defined(TESSERA_HIP) || defined(TESSERA_EMULATED)
  const uint32_t even = permute_by_bytes(low, high, nibbles & 0x07070707);
  const uint32_t odd = permute_by_bytes(low, high, nibbles >> 4 & 0x07070707);
  return {{permute_bytes(even, 0, 0x4140), permute_bytes(even, 0, 0x4342),
           permute_bytes(odd, 0, 0x4140), permute_bytes(odd, 0, 0x4342)}};
#else
  return as_halves(select_quad(low, high, nibbles, 0), select_quad(low, high, nibbles, 1));
#endif
}

// Signed levels plus 128, from their magnitudes and their signs, which are the bytes' top bits.
GPU_INLINE uint32_t biased_levels(uint32_t magnitudes, uint32_t signs) {
  const uint32_t ones = signs >> 7;
  return (magnitudes ^ (kTopBits - ones)) + ones;
}

// From a quad of small codes in bytes to the same in nibbles, in the half of a word for `side`.
GPU_INLINE uint32_t as_nibbles(uint32_t codes, int side) {
  const uint32_t pairs = codes | codes >> 4;
  return ((pairs & 0xff) | (pairs >> 8 & 0xff00)) << (16 * side);
}

// Moves bit `step` of each nibble to bit 2.
GPU_INLINE uint32_t third_bits(uint32_t word, int step) {
  return step < 2 ? word << (2 - step) : word >> (step - 2);
}

// kBits bits of each of a lane's 32 codes. Quad 2 * step + side has one code in each byte.
template <int kBits>
struct Plane {
  static constexpr int kBytes = kWarp * 4 * kBits;
  static constexpr int kPerWord = 8 / kBits;
  static constexpr int kVector = kBits < 4 ? kBits : 4;  // Words in one coalesced access.
  static constexpr uint32_t kMask = 0x01010101U * ((1U << kBits) - 1);

  Words<kVector> vectors[kBits / kVector];

  GPU_INLINE void read(const uint8_t* plane, int lane) {
#pragma unroll
    for (int i = 0; i < kBits / kVector; ++i)
      vectors[i] = reinterpret_cast<const Words<kVector>*>(plane)[i * kWarp + lane];
  }

  GPU_INLINE void write(uint8_t* plane, int lane) const {
#pragma unroll
    for (int i = 0; i < kBits / kVector; ++i)
      reinterpret_cast<Words<kVector>*>(plane)[i * kWarp + lane] = vectors[i];
  }

  GPU_INLINE uint32_t& word(int index) { return vectors[index / kVector].at[index % kVector]; }
  GPU_INLINE uint32_t word(int index) const { return vectors[index / kVector].at[index % kVector]; }

  static constexpr int place(int quad) { return quad % kPerWord * kBits; }

  GPU_INLINE uint32_t get(int quad) const { return word(quad / kPerWord) >> place(quad) & kMask; }
  GPU_INLINE void set(int quad, uint32_t codes) {
    word(quad / kPerWord) |= (codes & kMask) << place(quad);
  }
};

// Codes of 2, 4 or 8 bits.
template <int kBits>
struct OnePlane : Plane<kBits> {
  static constexpr int kFieldBits = kBits < 8 ? kBits : 0;

  // The word in whose bytes a step's codes lie, at place().
  GPU_INLINE uint32_t fields(int step) const { return this->word(2 * step / this->kPerWord); }
  GPU_INLINE uint32_t codes(int quad, const Segment& /*segment*/) const { return this->get(quad); }
};

// Codes of 5 or 6 bits.
template <int kLow, int kHigh>
struct TwoPlanes {
  static constexpr int kBytes = Plane<kLow>::kBytes + Plane<kHigh>::kBytes;

  Plane<kLow> low;
  Plane<kHigh> high;

  GPU_INLINE void read(const uint8_t* tile, int lane) {
    low.read(tile, lane);
    high.read(tile + Plane<kLow>::kBytes, lane);
  }
  GPU_INLINE void write(uint8_t* tile, int lane) const {
    low.write(tile, lane);
    high.write(tile + Plane<kLow>::kBytes, lane);
  }
  GPU_INLINE uint32_t codes(int quad, const Segment& /*segment*/) const {
    return low.get(quad) | high.get(quad) << kLow;
  }
  GPU_INLINE void set(int quad, uint32_t codes) {
    low.set(quad, codes);
    high.set(quad, codes >> kLow);
  }
};

// Codes of 3 bits. Both planes are in nibbles, so that one blend puts a whole step together. A word
// of low bits serves two steps, and the word of high bits all four.
struct ThreeBitPlanes : TwoPlanes<2, 1> {
  static constexpr int kFieldBits = 3;

  static constexpr int place(int quad) { return quad % 2 * 4; }
  GPU_INLINE uint32_t fields(int step) const {
    return blend_bits(0x33333333, low.word(step / 2) >> (step % 2 * 2),
                      third_bits(high.word(0), step));
  }
  GPU_INLINE uint32_t codes(int quad, const Segment& /*segment*/) const {
    return fields(quad / 2) >> place(quad) & 0x07070707;
  }
  GPU_INLINE void set(int quad, uint32_t codes) {
    low.word(quad / 4) |= (codes & Plane<2>::kMask) << (place(quad) + (quad & 2));
    high.word(0) |= (codes >> 2 & Plane<1>::kMask) << (place(quad) + quad / 2);
  }
};

// IQ4's indices into Segment::table, of which the first eight stand for negative levels. A quad is
// four adjacent nibbles, which a byte permute can select by.
struct Iq4Plane : Plane<4> {
  GPU_INLINE uint32_t codes(int quad, const Segment& segment) const {
    const uint32_t* table = segment.table;
#if defined(TESSERA_HIP) || defined(TESSERA_EMULATED)
    const auto look_up = [&](uint32_t nibbles) {
      const uint32_t choices = nibbles & 0x07070707;
      return permute_by_bytes(permute_by_bytes(kTopBits - table[0], kTopBits - table[1], choices),
                              permute_by_bytes(kTopBits + table[2], kTopBits + table[3], choices),
                              and_or(nibbles >> 1, 0x04040404, 0x03020100));
    };
    return permute_bytes(look_up(word(quad / 2)), look_up(word(quad / 2) >> 4),
                         quad % 2 == 0 ? 0x5140 : 0x7362);
#else
    const uint32_t nibbles = word(quad / 2) >> (quad % 2 * 16);
    // Magnitudes are below 128, so each lookup gives zero for an index in the other half.
    return kTopBits - select_bytes(table[0], table[1], nibbles) +
           select_bytes(table[2], table[3], nibbles ^ 0x8888);
#endif
  }
  GPU_INLINE void set(int quad, uint32_t codes) { word(quad / 2) |= as_nibbles(codes, quad % 2); }
};

// Four-bit floats. A quad's indices into Segment::table are the low bits of four adjacent nibbles.
// Its signs are the spare bits of the four bytes: side 0 has the top ones.
struct Fp4Plane : Plane<4> {
  GPU_INLINE uint32_t look_up(const uint32_t* table, int quad) const {
    return select_quad(table[0], table[1], word(quad / 2) & 0x77777777, quad % 2);
  }
  GPU_INLINE uint32_t shifted_signs(int quad) const { return word(quad / 2) << (quad % 2 * 4); }

  GPU_INLINE uint32_t codes(int quad, const Segment& segment) const {
    return biased_levels(look_up(segment.table, quad), shifted_signs(quad) & kTopBits);
  }
  // Two levels as halves, whose low bytes are all zero.
  GPU_INLINE __half2 levels(int quad, int upper, const Segment& segment) const {
    const uint32_t bytes = and_or(shifted_signs(quad), kTopBits, look_up(segment.table + 2, quad));
    return bits_as<__half2>(upper ? bytes & 0xff00ff00 : permute_bytes(bytes, 0, 0x2404));
  }
  GPU_INLINE void set(int quad, uint32_t codes) {
    word(quad / 2) |= as_nibbles(codes & 0x07070707, quad % 2) | (codes & 0x08080808)
                                                                     << (4 - quad % 2 * 4);
  }
};

// One bit of each code, for a table plane: bit `step` of a nibble belongs to that step's word.
struct SignPlane : Plane<1> {
  GPU_INLINE uint32_t of_step(int step) const { return third_bits(word(0), step) & 0x44444444; }
  GPU_INLINE void set(int quad, uint32_t signs) {
    word(0) |= as_nibbles(signs & kMask, quad % 2) << (quad / 2);
  }
};

// Indices into the first half of Segment::table: a two-bit digit, and a sign above it. A word of
// digits is in nibbles too, with an even step in their low bits and an odd one in their high bits.
struct SmallTablePlanes {
  static constexpr int kBytes = Plane<2>::kBytes + SignPlane::kBytes;

  Plane<2> digits;
  SignPlane signs;

  GPU_INLINE void read(const uint8_t* tile, int lane) {
    digits.read(tile, lane);
    signs.read(tile + Plane<2>::kBytes, lane);
  }
  GPU_INLINE void write(uint8_t* tile, int lane) const {
    digits.write(tile, lane);
    signs.write(tile + Plane<2>::kBytes, lane);
  }
  GPU_INLINE uint32_t indices(int step) const {
    return and_or(digits.word(step / 2) >> (step % 2 * 2), 0x33333333, signs.of_step(step));
  }
  GPU_INLINE uint32_t codes(int quad, const Segment& segment) const {
    return select_quad(segment.table[0], segment.table[1], indices(quad / 2), quad % 2);
  }
  GPU_INLINE void set(int quad, uint32_t codes) {
    digits.word(quad / 4) |= as_nibbles(codes & Plane<2>::kMask, quad % 2) << (quad & 2);
    signs.set(quad, codes >> 2);
  }
};

}  // namespace tessera::gpu
