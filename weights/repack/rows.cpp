#include "weights/repack/rows.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

#include "kernels/quant/quantise.h"

namespace tessera::repack {
namespace {

constexpr Levels kE2m1 = levels_of(TensorType::MXFP4);  // Twice the values.
constexpr TypeTraits kQ6K = traits_of(TensorType::Q6_K);

uint8_t* put_f16(float value, uint8_t* out) {
  const uint16_t half = float_to_f16(value);
  std::memcpy(out, &half, sizeof half);
  return out + sizeof half;
}

void put_nibbles(const uint8_t* codes, int offset, uint8_t* out) {
  for (int i = 0; i < formats::kHalf; ++i)
    out[i] = (codes[i] + offset) | (codes[i + formats::kHalf] + offset) << 4;
}

// An E4M3 scale has four significant bits and Q6_K's have seven, so those within a factor of 8 of
// the block's largest stay exact.
void write_q6_k(const uint8_t* codes, const uint8_t* scales, float global, uint8_t* out) {
  constexpr int kScales = kQ6K.block_weights / kNvfp4Group;
  constexpr int kHighBits = 128, kScaleBytes = 192, kUnit = 208;  // Offsets in a block.
  std::array<unsigned, kScales> units{};
  unsigned all = 0;
  for (int i = 0; i < kScales; ++i) all |= units[i] = formats::fp8_units(scales[i]);
  // The largest unit that loses nothing, since a small one is subnormal in f16.
  const int shift =
      all == 0 ? 0 : std::max(std::countr_zero(all), static_cast<int>(std::bit_width(all)) - 7);
  for (int i = 0; i < kScales; ++i) out[kScaleBytes + i] = (units[i] + (1U << shift) / 2) >> shift;
  put_f16(std::ldexp(formats::kFp8Unit * global, shift), out + kUnit);

  std::memset(out, 0, kScaleBytes);
  for (int g = 0; g < kQ6K.block_weights / kGroupSize; ++g, codes += kGroupSize) {
    const int low = g / 4 * 64 + g % 2 * 32;
    const int high = kHighBits + g / 4 * 32;
    for (int i = 0; i < kGroupSize; ++i) {
      const int code = kE2m1.table[codes[i]] + 32;
      out[low + i] |= (code & 15) << (g % 4 / 2 * 4);
      out[high + i] |= (code >> 4) << (g % 4 * 2);
    }
  }
}

}  // namespace

TensorType type_for_floats(int64_t cols) {
  return cols % kGroupSize == 0 ? TensorType::Q8_0 : TensorType::F16;
}

void write_floats(TensorType type, std::span<const float> values, uint8_t* out) {
  if (type == TensorType::Q8_0) return encode_row(type, values, out);
  for (const float value : values) out = put_f16(value, out);
}

void write_integers(TensorType type, const uint8_t* codes, int zero, float scale, uint8_t* out) {
  out = put_f16(scale, out);
  if (type == TensorType::Q4_0) return put_nibbles(codes, 8 - zero, out);
  if (type == TensorType::Q4_1)
    return put_nibbles(codes, 0, put_f16(-scale * static_cast<float>(zero), out));
  for (int i = 0; i < kGroupSize; ++i) out[i] = static_cast<uint8_t>(codes[i] - zero);
}

void write_fp8(const uint8_t* codes, float scale, uint8_t* out) {
  std::memcpy(out, &scale, sizeof scale);
  std::memcpy(out + sizeof scale, codes, kFp8Type.block_weights);
}

void write_mxfp4(const uint8_t* codes, uint8_t exponent, uint8_t* out) {
  out[0] = exponent;
  put_nibbles(codes, 0, out + 1);
}

void write_q2_0(const uint8_t* codes, const uint8_t* scale, uint8_t* out) {
  std::memcpy(out, scale, 2);
  for (int i = 0; i < 16; ++i, codes += 4)
    out[2 + i] = codes[0] | codes[1] << 2 | codes[2] << 4 | codes[3] << 6;
}

TensorType type_for_nvfp4(int64_t cols) {
  return cols % kQ6K.block_weights == 0 ? kQ6K.type : type_for_floats(cols);
}

void write_nvfp4(std::span<const uint8_t> codes, const uint8_t* scales, float global,
                 uint8_t* out) {
  const TensorType type = type_for_nvfp4(std::ssize(codes));
  if (type == kQ6K.type) {
    for (size_t i = 0; i < codes.size(); i += kQ6K.block_weights, out += kQ6K.block_bytes)
      write_q6_k(&codes[i], scales + i / kNvfp4Group, global, out);
    return;
  }
  std::vector<float> values(codes.size());
  for (size_t i = 0; i < codes.size(); ++i) {
    const int units = kE2m1.table[codes[i]] * formats::fp8_units(scales[i / kNvfp4Group]);
    values[i] = static_cast<float>(units) * formats::kFp8Unit * global;
  }
  write_floats(type, values, out);
}

}  // namespace tessera::repack
