// Weights as the CPU's SIMD GEMMs read them: a vector's lanes are different rows, so no sum crosses
// lanes. Nothing is requantised, so a GPU can make its tiles from them too.
//
// A part is padded with zeros to strips of kStripRows rows, and a strip is a few panels.
// Floats     A panel has 2 * lanes rows: [column][row], in the file's type.
// Quantised  A panel has `lanes` rows and is a run of the format's blocks:
//              block  d[lane], dmin[lane] if the format has minimums, then its groups
//              group  scale bytes [0 to 2][lane], then a vector for each bit of a code
//            Unpacked, vector v of a group has codes 4v to 4v + 3 of each row. They are stored in
//            planes of 8, 4, 2 and 1 bits, the widest holding the lowest bits. A plane of w bits is
//            w vectors, and has v's share in its vector v % w, from bit v / w * w of each byte.
// Codebooks  The codes stay indices, and the GEMM gathers their entries:
//              block  d[lane], words[lane] of the groups' 4-bit scales, words[lane] of the indices'
//                     high bits, then its groups
//              group  vectors of the indices' low bytes, and a 1-bit plane of signs
//            Where an entry's weights share one sign, that is the highest bit of its index instead.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "kernels/quant/blocks.h"

namespace tessera::cpu {

inline constexpr int kStripRows = 32;
inline constexpr int kGroupVectors = kGroupSize / 4;
inline constexpr uint32_t kEachByte = 0x01010101;

struct BlockLayout {
  constexpr explicit BlockLayout(TensorType type) {
    using enum TensorType;
    bits = levels_of(type).bits;
    groups = traits_of(type).block_weights / kGroupSize;
    has_min = type == Q4_1 || type == Q5_1 || type == Q2_K || type == Q4_K || type == Q5_K;
    fp8 = type == ROCmFP2 || type == ROCmFP3 || type == ROCmFP4 || type == FP4_FAST;
    halves = type == Q2_K || type == Q3_K || type == Q6_K || type == IQ2_XS || type == IQ2_S ||
             type == IQ1_M || (fp8 && type != FP4_FAST);
    d_type = type == MXFP4 ? BF16 : F16;
    d_bytes = fp8 ? 0 : 2;
    switch (type) {
      case IQ1_S:
      case IQ1_M: set_codebook(4, 4, 0.125F); break;
      case IQ2_XXS: set_codebook(4, 0, 0.125F); break;
      case IQ2_XS: set_codebook(4, 1, 0.125F); break;
      case IQ2_S: set_codebook(4, 2, 0.125F); break;
      case IQ3_XXS: set_codebook(8, 0, 0.25F); break;
      case IQ3_S: set_codebook(8, 1, 1); break;
      default:
        if (fp8 || groups == 8) scale_bytes = halves || has_min ? 2 : 1;
    }
  }

  // With a codebook: the bits that each of the eight groups has in its block's header.
  constexpr size_t group_scale_bits() const { return entries == 0 ? 0 : halves ? 8 : 4; }
  constexpr size_t group_high_bits() const { return entries * high_bits; }
  constexpr bool shares_signs() const { return high_bits == 4; }

  // For one row.
  constexpr size_t header_bytes() const {
    return d_bytes + (has_min ? 2 : group_scale_bits() + group_high_bits());
  }
  constexpr size_t code_bytes() const {
    return entries > 0 ? entries + (shares_signs() ? 0 : 4) : size_t{4} * bits;
  }
  constexpr size_t group_bytes() const { return scale_bytes + code_bytes(); }
  constexpr size_t block_bytes() const { return header_bytes() + groups * group_bytes(); }

  int bits = 0;
  int groups = 0;  // In a block.
  bool has_min = false;
  // Each half of a group has a scale: without a codebook, a signed byte or scale | min << 4.
  // Otherwise the group has a byte for its scale and one for its minimum.
  bool halves = false;
  bool fp8 = false;      // The scale bytes are the file's E4M3 ones, and there is no d.
  size_t entries = 0;    // Of a codebook, in a group.
  size_t high_bits = 0;  // Of an index.
  TensorType d_type = TensorType::F16;  // A type that holds d / d_factor exactly. dmin is f16.
  float d_factor = 1;
  size_t d_bytes = 0;
  size_t scale_bytes = 0;

 private:
  constexpr void set_codebook(size_t count, size_t bits_above_byte, float factor) {
    entries = count;
    high_bits = bits_above_byte;
    d_factor = factor;
  }
};

// Calls visit(std::integral_constant<TensorType, type>()).
template <class Visit>
void visit_type(TensorType type, const Visit& visit) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    ((type == kTensorTypes[kIndex].type
          ? visit(std::integral_constant<TensorType, kTensorTypes[kIndex].type>())
          : void()),
     ...);
  }(std::make_index_sequence<std::size(kTensorTypes)>());
}

constexpr size_t packed_row_bytes(TensorType type, int cols) {
  const TypeTraits traits = traits_of(type);
  return cols / traits.block_weights *
         (is_quantised(type) ? BlockLayout(type).block_bytes() : traits.block_bytes);
}

constexpr size_t packed_bytes(TensorType type, int rows, int cols) {
  return packed_row_bytes(type, cols) * ((rows + kStripRows - 1) / kStripRows * kStripRows);
}

// A row's panel, and its place among the panel's `height` rows.
struct Place {
  uint8_t* panel;
  int height, lane;
};

// Panels follow each other, so `part` may be the start of any strip at or before the row's.
constexpr Place place_of(uint8_t* part, size_t row_bytes, int height, int row) {
  return {part + (row - row % height) * row_bytes, height, row % height};
}

constexpr int panel_rows(bool quantised, int lanes) { return quantised ? lanes : 2 * lanes; }

// Where one row's share of one group lies. Its next scale byte is `lanes` bytes on, and its next
// word of codes 4 * lanes.
struct Slot {
  uint8_t *d, *dmin, *scales, *codes;
  uint8_t *nibbles, *high_bits;  // With a codebook.
};

constexpr Slot slot_of(const BlockLayout& layout, Place place, unsigned index) {
  const auto [panel, lanes, lane] = place;
  uint8_t* block = panel + index / layout.groups * layout.block_bytes() * lanes;
  uint8_t* group =
      block + (layout.header_bytes() + index % layout.groups * layout.group_bytes()) * lanes;
  uint8_t* after_d = block + layout.d_bytes * lanes;
  const size_t word = size_t{4} * lane;
  return {.d = block + layout.d_bytes * lane,
          .dmin = after_d + word / 2,
          .scales = group + lane,
          .codes = group + layout.scale_bytes * lanes + word,
          .nibbles = after_d + word,
          .high_bits = after_d + layout.group_scale_bits() * lanes + word};
}

// One row's fields in a run of words[lane]. None crosses a byte.
struct Fields {
  uint8_t* words;
  size_t lanes, bits;

  constexpr uint8_t& byte(size_t i) const {
    return words[i * bits / 32 * 4 * lanes + i * bits / 8 % 4];
  }
  constexpr int get(size_t i) const {
    return bits == 0 ? 0 : byte(i) >> (i * bits % 8) & ((1 << bits) - 1);
  }
  constexpr void set(size_t i, int value) const {
    if (bits > 0) byte(i) |= value << (i * bits % 8);
  }
};

TESSERA_HOST_DEVICE inline float read_number(TensorType type, const uint8_t* from) {
  if (type == TensorType::F32) return float_from_bits(formats::u32_at(from));
  return type == TensorType::F16 ? formats::f16_at(from) : bf16_to_float(formats::u16_at(from));
}

TESSERA_HOST_DEVICE inline float read_float(TensorType type, Place place, size_t col) {
  const size_t bytes = type == TensorType::F32 ? 4 : 2;
  return read_number(type, place.panel + (col * place.height + place.lane) * bytes);
}

// Vector v of the codes: the planes from `kWidth` bits down, which hold the bits from `kLow` up.
template <int kBits, int kWidth = 8, int kLow = 0>
TESSERA_HOST_DEVICE inline uint32_t read_planes(const uint8_t* from, size_t lanes, int v) {
  uint32_t codes = 0;
  if constexpr ((kBits & kWidth) != 0) {
    __builtin_memcpy(&codes, __builtin_assume_aligned(from + lanes * 4 * (kLow + v % kWidth), 4),
                     4);
    codes = (codes >> (v / kWidth * kWidth) & kEachByte * ((1 << kWidth) - 1)) << kLow;
  }
  if constexpr (kWidth > 1)
    codes |= read_planes<kBits, kWidth / 2, kLow + (kBits & kWidth)>(from, lanes, v);
  return codes;
}

template <int kBits>
TESSERA_HOST_DEVICE inline void read_codes(const uint8_t* from, size_t lanes, Group& group) {
  uint32_t codes[kGroupVectors];
  for (int v = 0; v < kGroupVectors; ++v) codes[v] = read_planes<kBits>(from, lanes, v);
  __builtin_memcpy(group.codes, codes, sizeof codes);
}

template <TensorType kType>
TESSERA_HOST_DEVICE inline void read_entries(size_t g, const Slot& slot, size_t lanes,
                                             Group& group) {
  constexpr BlockLayout kLayout(kType);
  for (size_t h = 0; h < 2; ++h)
    group.scale[h] =
        formats::odd(Fields{slot.nibbles, lanes, 4}.get(kLayout.halves ? 2 * g + h : g));
  uint32_t signs = 0;
  for (size_t i = 0; i < kLayout.entries; ++i) {
    const int high = Fields{slot.high_bits, lanes, kLayout.high_bits}.get(kLayout.entries * g + i);
    group.entries[i] = Fields{slot.codes, lanes, 8}.get(i) | high % 8 << 8;
    if (high >= 8) signs |= 0xffU << (8 * i);
  }
  if (!kLayout.shares_signs()) read_codes<1>(slot.codes + kLayout.entries * lanes, lanes, group);
  for (int i = 0; i < kGroupSize; ++i) signs |= uint32_t{group.codes[i]} << i;
  formats::read_entries<kType>(group, signs);
}

TESSERA_HOST_DEVICE inline Group read_scales(const BlockLayout& layout, const Slot& slot,
                                             size_t lanes) {
  Group group = formats::scaled(layout.fp8 ? formats::kFp8Unit
                                           : layout.d_factor * read_number(layout.d_type, slot.d));
  if (layout.has_min) formats::set_min(group, formats::f16_at(slot.dmin), 1, 1);
  for (size_t h = 0; h < 2 && layout.scale_bytes > 0; ++h) {
    const uint8_t byte = slot.scales[layout.halves ? h * lanes : 0];
    group.scale[h] = layout.fp8                        ? formats::fp8_units(byte)
                     : layout.halves && layout.has_min ? byte & 15
                                                       : static_cast<int8_t>(byte);
    if (layout.has_min) group.min[h] = layout.halves ? byte >> 4 : slot.scales[lanes];
  }
  return group;
}

// The inverse of packing: what unpack_group() gives for the file's row.
template <TensorType kType>
TESSERA_HOST_DEVICE inline Group read_group(Place place, int index) {
  constexpr BlockLayout kLayout(kType);
  const Slot slot = slot_of(kLayout, place, index);
  Group group = read_scales(kLayout, slot, place.height);
  if constexpr (kLayout.entries > 0)
    read_entries<kType>(index % kLayout.groups, slot, place.height, group);
  else
    read_codes<kLayout.bits>(slot.codes, place.height, group);
  return group;
}

}  // namespace tessera::cpu
