#include "kernels/gemm/cpu/packed.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernels/quant/half.h"

namespace tessera::cpu {
namespace {

static_assert(std::endian::native == std::endian::little);

void write_number(TensorType type, float value, uint8_t* to) {
  const uint16_t bits = type == TensorType::F16 ? float_to_f16(value) : float_to_bf16(value);
  std::memcpy(to, &bits, sizeof bits);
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

uint8_t scale_byte(const BlockLayout& layout, const Group& group, size_t i) {
  if (layout.fp8) return formats::fp8_byte(group.scale[i]);
  if (layout.halves) return group.scale[i] | group.min[i] << 4;
  return i == 0 ? group.scale[0] : group.min[0];
}

template <TensorType kType>
[[gnu::flatten]] void pack_quantised_row(const uint8_t* row, int cols, Place place) {
  const size_t lanes = place.height;
  constexpr BlockLayout kLayout(kType);
  for (int index = 0; index < cols / kGroupSize; ++index) {
    const Group group = unpack_group(kType, row, index);
    const Slot slot = slot_of(kLayout, place, index);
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

void pack_row(TensorType type, const uint8_t* row, int cols, Place place) {
  visit_type(type, [&](auto constant) {
    constexpr TensorType kType = decltype(constant)::value;
    if constexpr (is_quantised(kType)) {
      pack_quantised_row<kType>(row, cols, place);
    } else {
      constexpr size_t kBytes = traits_of(kType).block_bytes;
      for (size_t col = 0; std::cmp_less(col, cols); ++col)
        std::memcpy(place.panel + (col * place.height + place.lane) * kBytes, row + col * kBytes,
                    kBytes);
    }
  });
}

}  // namespace

PackedMatrix::PackedMatrix(std::span<const HostMatrix> parts, Form form, int lanes,
                           Context& context)
    : CpuMatrix(form, parts.front().cols), lanes_(lanes) {
  for (const HostMatrix& part : parts) {
    has_quantised_ |= is_quantised(part.type);
    bytes_ += packed_bytes(part.type, part.rows, cols());
  }
  memory_ = context.allocate_weights(bytes_);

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
  context.pool.run(static_cast<int>(strips_.size()), [&](int index, int /*thread*/) {
    const HostMatrix& source = sources[index];
    for (int row = 0; row < source.rows; ++row)
      pack_row(source.type, source.data + row * source.row_bytes(), cols(),
               place_in(strips_[index], row));
  });
}

Place PackedMatrix::place_in(const Strip& strip, int row) const {
  return place_of(strip.data, packed_row_bytes(strip.type, cols()),
                  panel_rows(is_quantised(strip.type), lanes_), row);
}

void PackedMatrix::read_row(int row, float* out) const {
  const Strip& strip = *std::prev(std::ranges::upper_bound(strips_, row, {}, &Strip::first_row));
  const Place place = place_in(strip, row - strip.first_row);
  visit_type(strip.type, [&](auto constant) {
    constexpr TensorType kType = decltype(constant)::value;
    if constexpr (is_quantised(kType)) {
      constexpr Levels kLevels = levels_of(kType);
      for (int index = 0; index < cols() / kGroupSize; ++index) {
        const Group group = read_group<kType>(place, index);
        for (int i = 0; i < kGroupSize; ++i) *out++ = weight_of(group, kLevels, i);
      }
    } else {
      for (int col = 0; col < cols(); ++col) out[col] = read_float(kType, place, col);
    }
  });
}

}  // namespace tessera::cpu
