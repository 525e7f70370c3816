#include "kernels/gemm/cpu/packed.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernels/device/host.h"
#include "kernels/quant/half.h"

namespace tessera::cpu {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint32_t kEachByte = 0x01010101;

size_t packed_row_bytes(TensorType type, int cols) {
  const TypeTraits traits = traits_of(type);
  return cols / traits.block_weights *
         (is_quantised(type) ? BlockLayout(type).block_bytes() : traits.block_bytes);
}

void write_number(TensorType type, float value, uint8_t* to) {
  const uint16_t bits = type == TensorType::F16 ? float_to_f16(value) : float_to_bf16(value);
  std::memcpy(to, &bits, sizeof bits);
}

float read_number(TensorType type, const uint8_t* from) {
  if (type == TensorType::F32) return float_from_bits(formats::u32_at(from));
  return type == TensorType::F16 ? formats::f16_at(from) : bf16_to_float(formats::u16_at(from));
}

// Where one row's share of one group lies. Its next scale byte is `lanes` bytes on, and its next
// word of codes 4 * lanes.
struct Slot {
  uint8_t *d, *dmin, *scales, *codes;
  uint8_t *nibbles, *high_bits;  // With a codebook.
};

Slot slot_of(const BlockLayout& layout, uint8_t* panel, size_t lanes, size_t lane, int index) {
  uint8_t* block = panel + index / layout.groups * layout.block_bytes() * lanes;
  uint8_t* group =
      block + (layout.header_bytes() + index % layout.groups * layout.group_bytes()) * lanes;
  uint8_t* after_d = block + layout.d_bytes * lanes;
  return {.d = block + layout.d_bytes * lane,
          .dmin = after_d + 2 * lane,
          .scales = group + lane,
          .codes = group + layout.scale_bytes * lanes + 4 * lane,
          .nibbles = after_d + 4 * lane,
          .high_bits = after_d + layout.group_scale_bits() * lanes + 4 * lane};
}

// The planes from `kWidth` bits down, which hold a code's bits from `kLow` up.
template <int kBits, int kWidth = 8, int kLow = 0>
void write_planes(const Group& group, uint8_t* to, size_t lanes) {
  if constexpr ((kBits & kWidth) != 0) {
    for (size_t stored = 0; stored < kWidth; ++stored) {
      uint32_t word = 0;
      for (size_t shift = 0; shift < 8; shift += kWidth) {
        uint32_t codes = 0;
        std::memcpy(&codes, group.codes + 4 * (shift + stored), sizeof codes);
        word |= (codes >> kLow & kEachByte * ((1 << kWidth) - 1)) << shift;
      }
      std::memcpy(to + (kLow + stored) * 4 * lanes, &word, sizeof word);
    }
  }
  if constexpr (kWidth > 1)
    write_planes<kBits, kWidth / 2, kLow + (kBits & kWidth)>(group, to, lanes);
}

void read_planes(int bits, const uint8_t* from, size_t lanes, Group& group) {
  for (int width = 8, low = 0; width > 0; low += bits & width, width /= 2) {
    if ((bits & width) == 0) continue;
    for (int i = 0; i < kGroupSize; ++i) {
      const int vector = i / 4;
      const uint8_t byte = from[lanes * 4 * (low + vector % width) + i % 4];
      group.codes[i] |= (byte >> (vector / width * width) & ((1 << width) - 1)) << low;
    }
  }
}

// One row's fields in a run of words[lane]. None crosses a byte.
struct Fields {
  uint8_t* words;
  size_t lanes, bits;

  uint8_t& byte(size_t i) const { return words[i * bits / 32 * 4 * lanes + i * bits / 8 % 4]; }
  int get(size_t i) const { return bits == 0 ? 0 : byte(i) >> (i * bits % 8) & ((1 << bits) - 1); }
  void set(size_t i, int value) const {
    if (bits > 0) byte(i) |= value << (i * bits % 8);
  }
};

// Group `g` of its block, of a type with a codebook. The memory must have started as zeros.
void write_entries(const BlockLayout& layout, const Group& group, size_t g, const Slot& slot,
                   size_t lanes) {
  const size_t scales = layout.halves ? 2 : 1;
  for (size_t h = 0; h < scales; ++h)
    Fields{slot.nibbles, lanes, 4}.set(scales * g + h, group.scale[h] / 2);
  Group signs{};
  for (int i = 0; i < kGroupSize; ++i) signs.codes[i] = group.codes[i] >> (layout.bits - 1);
  for (size_t i = 0; i < layout.entries; ++i) {
    Fields{slot.codes, lanes, 8}.set(i, group.entries[i] & 255);
    Fields{slot.high_bits, lanes, layout.high_bits}.set(
        layout.entries * g + i,
        group.entries[i] >> 8 | (layout.shares_signs() ? signs.codes[8 * i] << 3 : 0));
  }
  if (!layout.shares_signs()) write_planes<1>(signs, slot.codes + layout.entries * lanes, lanes);
}

template <TensorType kType>
void read_entries(size_t g, const Slot& slot, size_t lanes, Group& group) {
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
  if (!kLayout.shares_signs()) read_planes(1, slot.codes + kLayout.entries * lanes, lanes, group);
  for (int i = 0; i < kGroupSize; ++i) signs |= uint32_t{group.codes[i]} << i;
  formats::read_entries<kType>(group, signs);
}

uint8_t scale_byte(const BlockLayout& layout, const Group& group, size_t i) {
  if (layout.fp8) return formats::fp8_byte(group.scale[i]);
  if (layout.halves) return group.scale[i] | group.min[i] << 4;
  return i == 0 ? group.scale[0] : group.min[0];
}

template <TensorType kType>
[[gnu::flatten]] void pack_quantised_row(const uint8_t* row, int cols, uint8_t* panel, size_t lanes,
                                         size_t lane) {
  constexpr BlockLayout kLayout(kType);
  for (int index = 0; index < cols / kGroupSize; ++index) {
    const Group group = unpack_group(kType, row, index);
    const Slot slot = slot_of(kLayout, panel, lanes, lane, index);
    if (!kLayout.fp8 && index % kLayout.groups == 0) {
      write_number(kLayout.d_type, group.d / kLayout.d_factor, slot.d);
      if (kLayout.has_min) write_number(TensorType::F16, group.dmin, slot.dmin);
    }
    for (size_t i = 0; i < kLayout.scale_bytes; ++i)
      slot.scales[i * lanes] = scale_byte(kLayout, group, i);
    if constexpr (kLayout.entries > 0)
      write_entries(kLayout, group, index % kLayout.groups, slot, lanes);
    else
      write_planes<kLayout.bits>(group, slot.codes, lanes);
  }
}

Group read_scales(const BlockLayout& layout, const Slot& slot, size_t lanes) {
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

Group read_group(TensorType type, int g, const Slot& slot, size_t lanes) {
  const BlockLayout layout(type);
  Group group = read_scales(layout, slot, lanes);
  visit_type(type, [&](auto constant) {
    if constexpr (BlockLayout(constant).entries > 0) read_entries<constant>(g, slot, lanes, group);
  });
  if (layout.entries == 0) read_planes(layout.bits, slot.codes, lanes, group);
  return group;
}

// A row's panel, and its place among the panel's `height` rows.
struct Place {
  uint8_t* panel;
  size_t height, lane;
};

Place place_of(const Strip& strip, int row, int cols, size_t lanes) {
  const size_t height = is_quantised(strip.type) ? lanes : 2 * lanes;
  return {strip.data + row / height * height * packed_row_bytes(strip.type, cols), height,
          row % height};
}

void pack_row(TensorType type, const uint8_t* row, int cols, Place place) {
  visit_type(type, [&](auto constant) {
    constexpr TensorType kType = decltype(constant)::value;
    if constexpr (is_quantised(kType)) {
      pack_quantised_row<kType>(row, cols, place.panel, place.height, place.lane);
    } else {
      constexpr size_t kBytes = traits_of(kType).block_bytes;
      for (int col = 0; col < cols; ++col)
        std::memcpy(place.panel + (col * place.height + place.lane) * kBytes, row + col * kBytes,
                    kBytes);
    }
  });
}

}  // namespace

PackedMatrix::PackedMatrix(std::span<const HostMatrix> parts, Form form, int lanes,
                           ThreadPool& pool)
    : CpuMatrix(form, parts.front().cols), lanes_(lanes) {
  for (const HostMatrix& part : parts) {
    has_quantised_ |= is_quantised(part.type);
    bytes_ += packed_row_bytes(part.type, cols()) * kStripRows * ceil_div(part.rows, kStripRows);
  }
  memory_ = allocate_dense(bytes_);

  std::vector<HostMatrix> sources;
  auto* next = static_cast<uint8_t*>(memory_.get());
  int first_row = 0;
  for (const HostMatrix& part : parts) {
    for (int row = 0; row < part.rows; row += kStripRows) {
      const int count = std::min(kStripRows, part.rows - row);
      sources.push_back({part.type, count, part.cols, part.data + row * part.row_bytes()});
      strips_.push_back({part.type, first_row + row, count, next});
      next += packed_row_bytes(part.type, cols()) * kStripRows;
    }
    first_row += part.rows;
  }
  pool.run(static_cast<int>(strips_.size()), [&](int index, int /*thread*/) {
    const HostMatrix& source = sources[index];
    for (int row = 0; row < source.rows; ++row)
      pack_row(source.type, source.data + row * source.row_bytes(), cols(),
               place_of(strips_[index], row, cols(), lanes_));
  });
}

void PackedMatrix::read_row(int row, float* out) const {
  const Strip& strip = *std::prev(std::ranges::upper_bound(strips_, row, {}, &Strip::first_row));
  const Place place = place_of(strip, row - strip.first_row, cols(), lanes_);
  if (!is_quantised(strip.type)) {
    const size_t bytes = traits_of(strip.type).block_bytes;
    for (int col = 0; col < cols(); ++col)
      out[col] = read_number(strip.type, place.panel + (col * place.height + place.lane) * bytes);
    return;
  }
  const BlockLayout layout(strip.type);
  const Levels levels = levels_of(strip.type);
  for (int index = 0; index < cols() / kGroupSize; ++index, out += kGroupSize) {
    const Group group = read_group(strip.type, index % layout.groups,
                                   slot_of(layout, place.panel, lanes_, place.lane, index), lanes_);
    for (int i = 0; i < kGroupSize; ++i) out[i] = weight_of(group, levels, i);
  }
}

}  // namespace tessera::cpu
