// Reads every quantised format into one common form, from which each device packs its own layout.
#pragma once

#include <cstdint>

#include "kernels/device/host_device.h"
#include "kernels/quant/codebooks.h"
#include "kernels/quant/half.h"
#include "kernels/quant/tensor_type.h"

namespace tessera {

inline constexpr int kGroupSize = 32;

// 32 consecutive weights of a row. With h = i / 16,
//   weight[i] = d * scale[h] * level(codes[i]) - dmin * min[h]
// d and dmin hold for the format's whole block. Formats with one f16 scale have scale = 1, and
// min = 1 if they have a minimum, else 0.
struct Group {
  uint8_t codes[kGroupSize];
  float d, dmin;
  int scale[2], min[2];
  // With a codebook, a code's top bit is its sign, and the rest comes from these entries.
  uint16_t entries[kGroupSize / 4];
};

// What a format's codes stand for: table[code] if it has a table, else code - zero.
struct Levels {
  int bits;  // Every code is below 1 << bits. At most 4 with a table.
  int zero;
  bool has_table;
  int8_t table[16];
};

// Float types have no levels: their `bits` is 0.
TESSERA_HOST_DEVICE constexpr Levels levels_of(TensorType type) {
  switch (type) {
    case TensorType::Q2_K: return {2, 0, false, {}};
    case TensorType::Q2_0:
    case TensorType::ROCmFP2: return {2, 1, false, {}};
    case TensorType::Q3_K: return {3, 4, false, {}};
    case TensorType::Q4_0: return {4, 8, false, {}};
    case TensorType::Q4_1:
    case TensorType::Q4_K: return {4, 0, false, {}};
    case TensorType::Q5_0: return {5, 16, false, {}};
    case TensorType::Q5_1:
    case TensorType::Q5_K: return {5, 0, false, {}};
    case TensorType::Q6_K: return {6, 32, false, {}};
    case TensorType::Q8_0: return {8, 128, false, {}};
    // Eighths: the digits stand for -1, 0 and 1, and the sign is that of an eighth added to each.
    case TensorType::IQ1_S:
    case TensorType::IQ1_M: return {3, 0, true, {-7, 1, 9, 0, -9, -1, 7}};
    case TensorType::IQ2_S:
    case TensorType::IQ2_XS:
    case TensorType::IQ2_XXS: return {3, 0, true, {8, 25, 43, 0, -8, -25, -43}};
    case TensorType::ROCmFP3: return {3, 0, true, {0, 1, 2, 4, 0, -1, -2, -4}};
    case TensorType::IQ3_XXS:
      return {4, 0, true, {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62}};
    case TensorType::IQ3_S:
      return {4, 0, true, {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}};
    case TensorType::IQ4_NL:
    case TensorType::IQ4_XS:
      return {
          4, 0, true, {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
    case TensorType::MXFP4:
      return {4, 0, true, {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}};
    case TensorType::ROCmFP4:
    case TensorType::FP4_FAST:
      return {4, 0, true, {0, 1, 2, 3, 4, 6, 8, 10, 0, -1, -2, -3, -4, -6, -8, -10}};
    default: return {};
  }
}

TESSERA_HOST_DEVICE constexpr int level(const Levels& levels, uint8_t code) {
  return levels.has_table ? levels.table[code] : code - levels.zero;
}

// One reader for each format. `block` is a whole block, and `g` one of its groups.
namespace formats {

inline constexpr int kHalf = kGroupSize / 2;

TESSERA_HOST_DEVICE inline uint32_t u16_at(const uint8_t* at) { return at[0] | at[1] << 8; }
TESSERA_HOST_DEVICE inline uint32_t u32_at(const uint8_t* at) {
  return u16_at(at) | u16_at(at + 2) << 16;
}
TESSERA_HOST_DEVICE inline float f16_at(const uint8_t* at) { return f16_to_float(u16_at(at)); }

// A group without minimums, whose codes are still zero.
TESSERA_HOST_DEVICE inline Group scaled(float d, int first = 1, int second = 1) {
  return {{}, d, 0, {first, second}, {0, 0}, {}};
}

TESSERA_HOST_DEVICE inline void set_min(Group& group, float dmin, int first, int second) {
  group.dmin = dmin;
  group.min[0] = first;
  group.min[1] = second;
}

// Byte i holds code i in its low half and code i + 16 in its high half.
TESSERA_HOST_DEVICE inline void read_nibbles(Group& group, const uint8_t* bytes) {
  for (int i = 0; i < kHalf; ++i) {
    group.codes[i] = bytes[i] & 15;
    group.codes[i + kHalf] = bytes[i] >> 4;
  }
}

// Bits [from, from + count) of byte i become bits [to, to + count) of code i.
TESSERA_HOST_DEVICE inline void read_plane(Group& group, const uint8_t* __restrict__ bytes,
                                           int from, int count, int to) {
  for (int i = 0; i < kGroupSize; ++i)
    group.codes[i] |= (bytes[i] >> from & ((1 << count) - 1)) << to;
}

// Bit i of `bits` becomes bit `to` of code i.
TESSERA_HOST_DEVICE inline void read_bits(Group& group, uint32_t bits, int to) {
  for (int i = 0; i < kGroupSize; ++i) group.codes[i] |= (bits >> i & 1) << to;
}

// Codes of kBits bits, one after another from the lowest bit of the first byte.
template <int kBits>
TESSERA_HOST_DEVICE inline void read_stream(Group& group, const uint8_t* bytes) {
  for (int first = 0; first < kGroupSize; first += 8, bytes += kBits) {
    uint32_t eight = 0;
    for (int i = 0; i < kBits; ++i) eight |= bytes[i] << (8 * i);
    for (int i = 0; i < 8; ++i) group.codes[first + i] = eight >> (kBits * i) & ((1 << kBits) - 1);
  }
}

// Completes the codes from the group's entries. Bit i of `signs` is set if weight i is negative.
template <TensorType kType>
TESSERA_HOST_DEVICE inline void read_entries(Group& group, uint32_t signs) {
  constexpr int kDigits = decltype(kCodebook<kType>)::kDigits;
  for (int i = 0; i < kGroupSize; ++i)
    group.codes[i] =
        bytewise_codebook<kType>()[group.entries[i / kDigits]] >> bytewise_place(i % kDigits) & 15;
  constexpr int kSignBit = levels_of(kType).bits - 1;
  read_bits(group, signs, kSignBit);
}

// Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL: f16 d, [f16 minimum], [32 fifth bits], nibbles.
TESSERA_HOST_DEVICE inline Group small_block(const uint8_t* block, bool has_min, int bits) {
  Group group = scaled(f16_at(block));
  if (has_min) set_min(group, -f16_at(block + 2), 1, 1);
  const uint8_t* codes = block + (has_min ? 4 : 2);
  read_nibbles(group, bits == 5 ? codes + 4 : codes);
  if (bits == 5) read_bits(group, u32_at(codes), 4);
  return group;
}

// f16 d, 32 signed bytes.
TESSERA_HOST_DEVICE inline Group q8_0(const uint8_t* block) {
  Group group = scaled(f16_at(block));
  for (int i = 0; i < kGroupSize; ++i) group.codes[i] = block[2 + i] ^ 0x80;
  return group;
}

// f16 d, then 64 codes.
TESSERA_HOST_DEVICE inline Group q2_0(const uint8_t* block, int g) {
  Group group = scaled(f16_at(block));
  read_stream<2>(group, block + 2 + 8 * g);
  return group;
}

// A byte e, for d = 2^(e - 128), then nibbles.
TESSERA_HOST_DEVICE inline Group mxfp4(const uint8_t* block) {
  const uint32_t e = block[0];
  Group group = scaled(float_from_bits(e < 2 ? 0x00200000U << e : (e - 1) << 23));
  read_nibbles(group, block + 1);
  return group;
}

// Half of an unsigned E4M3 number is a whole multiple of this.
inline constexpr float kFp8Unit = 0x1p-10F;

// Bytes that are no such number stand for zero, as they do where the format comes from.
TESSERA_HOST_DEVICE constexpr int fp8_units(int byte) {
  return byte > 0x7e ? 0 : byte < 8 ? byte : (8 + byte % 8) << (byte / 8 - 1);
}

inline constexpr float kLargestE4m3 = 448;

TESSERA_HOST_DEVICE inline float e4m3_to_float(uint8_t byte) {
  const int magnitude = byte & 0x7f;
  const float value = magnitude == 0x7f ? float_from_bits(0x7fc00000)
                                        : 2 * kFp8Unit * static_cast<float>(fp8_units(magnitude));
  return byte > 0x7f ? -value : value;
}

// Of a block of kFp8Type.
TESSERA_HOST_DEVICE inline float fp8_scale(const uint8_t* block) {
  return float_from_bits(u32_at(block));
}
TESSERA_HOST_DEVICE inline const uint8_t* fp8_codes(const uint8_t* block) { return block + 4; }

// The inverse of fp8_units(): the byte for a scale.
TESSERA_HOST_DEVICE inline uint32_t fp8_byte(int units) {
  return units < 8 ? units : (bits_of(static_cast<float>(units)) >> 20) - (127 + 2) * 8;
}

// ROCmFP2, 3 and 4, and FP4_FAST: the codes, then an E4M3 scale for each half or one for both.
template <int kBits, int kScales>
TESSERA_HOST_DEVICE inline Group rocm_fp(const uint8_t* block) {
  const uint8_t* scales = block + kGroupSize * kBits / 8;
  Group group = scaled(kFp8Unit, fp8_units(scales[0]), fp8_units(scales[kScales - 1]));
  if constexpr (kBits == 4)
    read_nibbles(group, block);
  else
    read_stream<kBits>(group, block);
  return group;
}

// 16 bytes of 4-bit scale and minimum, 64 of codes, f16 d, f16 dmin.
TESSERA_HOST_DEVICE inline Group q2_k(const uint8_t* block, int g) {
  const int first = block[2 * g];
  const int second = block[2 * g + 1];
  Group group = scaled(f16_at(block + 80), first & 15, second & 15);
  set_min(group, f16_at(block + 82), first >> 4, second >> 4);
  read_plane(group, block + 16 + g / 4 * 32, g % 4 * 2, 2, 0);
  return group;
}

TESSERA_HOST_DEVICE inline int q3_k_scale(const uint8_t* scales, int i) {
  const int low = scales[i % 8] >> (i / 8 * 4) & 15;
  const int high = scales[8 + i % 4] >> (i / 4 * 2) & 3;
  return (low | high << 4) - 32;
}

// 32 bytes of third bits, 64 of low bits, 12 of 6-bit scales, f16 d.
TESSERA_HOST_DEVICE inline Group q3_k(const uint8_t* block, int g) {
  Group group =
      scaled(f16_at(block + 108), q3_k_scale(block + 96, 2 * g), q3_k_scale(block + 96, 2 * g + 1));
  read_plane(group, block + 32 + g / 4 * 32, g % 4 * 2, 2, 0);
  read_plane(group, block, g, 1, 2);
  return group;
}

// Q4_K and Q5_K: f16 d, f16 dmin, 12 bytes of 6-bit scales and minimums, [32 of fifth bits], 128
// of low bits.
TESSERA_HOST_DEVICE inline Group q4_k(const uint8_t* block, int g, int bits) {
  const uint8_t* packed = block + 4 + g % 4;
  const int scale = g < 4 ? packed[0] & 63 : (packed[8] & 15) | packed[0] >> 6 << 4;
  const int min = g < 4 ? packed[4] & 63 : packed[8] >> 4 | packed[4] >> 6 << 4;
  Group group = scaled(f16_at(block), scale, scale);
  set_min(group, f16_at(block + 2), min, min);
  read_plane(group, block + (bits == 5 ? 48 : 16) + g / 2 * 32, g % 2 * 4, 4, 0);
  if (bits == 5) read_plane(group, block + 16, g, 1, 4);
  return group;
}

// 128 bytes of low bits, 64 of high bits, 16 signed scales, f16 d.
TESSERA_HOST_DEVICE inline Group q6_k(const uint8_t* block, int g) {
  Group group = scaled(f16_at(block + 208), static_cast<int8_t>(block[192 + 2 * g]),
                       static_cast<int8_t>(block[193 + 2 * g]));
  read_plane(group, block + g / 4 * 64 + g % 2 * 32, g % 4 / 2 * 4, 4, 0);
  read_plane(group, block + 128 + g / 4 * 32, g % 4 * 2, 2, 4);
  return group;
}

TESSERA_HOST_DEVICE inline int odd(uint32_t n) { return 2 * static_cast<int>(n) + 1; }

// The low seven bits are signs, and the eighth makes the number of negative weights even.
TESSERA_HOST_DEVICE inline uint32_t eight_signs(uint32_t bits) {
  const uint32_t seven = bits & 127;
  return seven | (0x6996 >> ((seven ^ seven >> 4) & 15) & 1) << 7;
}

// A group of IQ2_XXS or IQ3_XXS: its codebook indices, and a word of 4 x 7 signs and a 4-bit scale.
template <TensorType kType>
TESSERA_HOST_DEVICE inline Group xxs_group(float d, const uint8_t* indices, uint32_t word) {
  Group group = scaled(d, odd(word >> 28), odd(word >> 28));
  for (int i = 0; i < kGroupSize / decltype(kCodebook<kType>)::kDigits; ++i)
    group.entries[i] = indices[i];
  uint32_t signs = 0;
  for (int part = 0; part < 4; ++part) signs |= eight_signs(word >> (7 * part)) << (8 * part);
  read_entries<kType>(group, signs);
  return group;
}

// f16 d, then each group's indices and word.
TESSERA_HOST_DEVICE inline Group iq2_xxs(const uint8_t* block, int g) {
  const uint8_t* indices = block + 2 + 8 * g;
  return xxs_group<TensorType::IQ2_XXS>(f16_at(block) / 8, indices, u32_at(indices + 4));
}

// f16 d, 64 indices, the groups' words.
TESSERA_HOST_DEVICE inline Group iq3_xxs(const uint8_t* block, int g) {
  return xxs_group<TensorType::IQ3_XXS>(f16_at(block) / 4, block + 2 + 8 * g,
                                        u32_at(block + 66 + 4 * g));
}

// f16 d, 32 times a 9-bit codebook index and 7 signs, 8 bytes of 4-bit scales.
TESSERA_HOST_DEVICE inline Group iq2_xs(const uint8_t* block, int g) {
  Group group = scaled(f16_at(block) / 8, odd(block[66 + g] & 15), odd(block[66 + g] >> 4));
  uint32_t signs = 0;
  for (int part = 0; part < 4; ++part) {
    const uint32_t both = u16_at(block + 2 + 8 * g + 2 * part);
    group.entries[part] = both & 511;
    signs |= eight_signs(both >> 9) << (8 * part);
  }
  read_entries<TensorType::IQ2_XS>(group, signs);
  return group;
}

// f16 d, 32 codebook indices, 32 bytes of signs, 8 of the indices' high bits, 8 of 4-bit scales.
TESSERA_HOST_DEVICE inline Group iq2_s(const uint8_t* block, int g) {
  Group group = scaled(f16_at(block) / 8, odd(block[74 + g] & 15), odd(block[74 + g] >> 4));
  for (int part = 0; part < 4; ++part)
    group.entries[part] = block[2 + 4 * g + part] | (block[66 + g] >> (2 * part) & 3) << 8;
  read_entries<TensorType::IQ2_S>(group, u32_at(block + 34 + 4 * g));
  return group;
}

// f16 d, 32 codebook indices, and 16 bits for each group: 4 x 3 high bits, a 3-bit scale, a sign.
TESSERA_HOST_DEVICE inline Group iq1_s(const uint8_t* block, int g) {
  const uint32_t rest = u16_at(block + 34 + 2 * g);
  Group group = scaled(f16_at(block) / 8, odd(rest >> 12 & 7), odd(rest >> 12 & 7));
  for (int part = 0; part < 4; ++part)
    group.entries[part] = block[2 + 4 * g + part] | (rest >> (3 * part) & 7) << 8;
  read_entries<TensorType::IQ1_S>(group, rest >> 15 != 0 ? ~0U : 0U);
  return group;
}

// 32 codebook indices, a nibble of 3 high bits and a sign for each, then 4 times 16 bits: four
// 3-bit scales and a nibble of the f16 d.
TESSERA_HOST_DEVICE inline Group iq1_m(const uint8_t* block, int g) {
  uint32_t d = 0;
  for (int i = 0; i < 4; ++i) d |= block[49 + 2 * i] >> 4 << (4 * i);
  const uint32_t scales = u16_at(block + 48 + g / 2 * 2) >> (g % 2 * 6);
  Group group = scaled(f16_to_float(d) / 8, odd(scales & 7), odd(scales >> 3 & 7));
  uint32_t signs = 0;
  for (int part = 0; part < 4; ++part) {
    const uint32_t nibble = u16_at(block + 32 + 2 * g) >> (4 * part);
    group.entries[part] = block[4 * g + part] | (nibble & 7) << 8;
    signs |= (nibble >> 3 & 1) * 0xff << (8 * part);
  }
  read_entries<TensorType::IQ1_S>(group, signs);
  return group;
}

// f16 d, 64 codebook indices, 8 bytes of their ninth bits, 32 of signs, 4 of 4-bit scales.
TESSERA_HOST_DEVICE inline Group iq3_s(const uint8_t* block, int g) {
  const int scale = odd(block[106 + g / 2] >> (g % 2 * 4) & 15);
  Group group = scaled(f16_at(block), scale, scale);
  for (int part = 0; part < 8; ++part)
    group.entries[part] = block[2 + 8 * g + part] | (block[66 + g] >> part & 1) << 8;
  read_entries<TensorType::IQ3_S>(group, u32_at(block + 74 + 4 * g));
  return group;
}

// f16 d, the scales' high bits in 2 bytes and their low bits in 4, nibbles.
TESSERA_HOST_DEVICE inline Group iq4_xs(const uint8_t* block, int g) {
  const int low = block[4 + g / 2] >> (g % 2 * 4) & 15;
  const int high = static_cast<int>(u16_at(block + 2) >> (2 * g) & 3);
  const int scale = (low | high << 4) - 32;
  Group group = scaled(f16_at(block), scale, scale);
  read_nibbles(group, block + 8 + 16 * g);
  return group;
}

}  // namespace formats

// Group `index` of the row that starts at `row`, which needs no alignment.
TESSERA_HOST_DEVICE inline Group unpack_group(TensorType type, const uint8_t* row, int index) {
  const size_t small = index;    // The block, where a block is one group...
  const size_t big = index / 8;  // ...and where it is eight.
  const int g = index % 8;
  switch (type) {
    case TensorType::Q4_0:
    case TensorType::IQ4_NL: return formats::small_block(row + small * 18, false, 4);
    case TensorType::Q4_1: return formats::small_block(row + small * 20, true, 4);
    case TensorType::Q5_0: return formats::small_block(row + small * 22, false, 5);
    case TensorType::Q5_1: return formats::small_block(row + small * 24, true, 5);
    case TensorType::Q8_0: return formats::q8_0(row + small * 34);
    case TensorType::Q2_0: return formats::q2_0(row + small / 2 * 18, index % 2);
    case TensorType::MXFP4: return formats::mxfp4(row + small * 17);
    case TensorType::ROCmFP2: return formats::rocm_fp<2, 2>(row + small * 10);
    case TensorType::ROCmFP3: return formats::rocm_fp<3, 2>(row + small * 14);
    case TensorType::ROCmFP4: return formats::rocm_fp<4, 2>(row + small * 18);
    case TensorType::FP4_FAST: return formats::rocm_fp<4, 1>(row + small * 17);
    case TensorType::Q2_K: return formats::q2_k(row + big * 84, g);
    case TensorType::Q3_K: return formats::q3_k(row + big * 110, g);
    case TensorType::Q4_K: return formats::q4_k(row + big * 144, g, 4);
    case TensorType::Q5_K: return formats::q4_k(row + big * 176, g, 5);
    case TensorType::Q6_K: return formats::q6_k(row + big * 210, g);
    case TensorType::IQ1_S: return formats::iq1_s(row + big * 50, g);
    case TensorType::IQ1_M: return formats::iq1_m(row + big * 56, g);
    case TensorType::IQ2_XS: return formats::iq2_xs(row + big * 74, g);
    case TensorType::IQ2_S: return formats::iq2_s(row + big * 82, g);
    case TensorType::IQ3_XXS: return formats::iq3_xxs(row + big * 98, g);
    case TensorType::IQ2_XXS: return formats::iq2_xxs(row + big * 66, g);
    case TensorType::IQ3_S: return formats::iq3_s(row + big * 110, g);
    case TensorType::IQ4_XS: return formats::iq4_xs(row + big * 136, g);
    default: return {};
  }
}

// Weight i of a group.
TESSERA_HOST_DEVICE inline float weight_of(const Group& group, const Levels& levels, int i) {
  const int h = i / formats::kHalf;
  return group.d * static_cast<float>(group.scale[h]) *
             static_cast<float>(level(levels, group.codes[i])) -
         group.dmin * static_cast<float>(group.min[h]);
}

}  // namespace tessera
