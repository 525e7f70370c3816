#include "kernels/quant/quantise.h"

#include <array>
#include <cmath>
#include <cstring>

namespace tessera {
namespace {

using Scaled = std::array<float, kGroupSize>;

// Writes a block's scale, and gives its values in steps of that scale before its rounding to f16.
Scaled start_block(const float* values, float scale, uint8_t* block) {
  const uint16_t half = float_to_f16(scale);
  std::memcpy(block, &half, sizeof half);
  Scaled scaled{};
  if (!std::isnormal(scale)) return scaled;
  const float inverse = 1 / scale;
  for (int i = 0; i < kGroupSize; ++i) scaled[i] = values[i] * inverse;
  return scaled;
}

void encode_q8_0(const float* values, uint8_t* block) {
  // Halves round away from zero, as with std::round(), but this vectorises.
  constexpr float kJustUnderHalf = 0.5F - 0x1p-25F;
  const Scaled scaled = start_block(values, largest_in_group(values) / 127, block);
  for (int i = 0; i < kGroupSize; ++i)
    block[2 + i] = static_cast<int>(scaled[i] + std::copysign(kJustUnderHalf, scaled[i]));
}

// The first value of the largest magnitude becomes -8, the level that has no opposite.
void encode_q4_0(const float* values, uint8_t* block) {
  const uint32_t largest = bits_of(largest_in_group(values));
  const float extreme = *std::find_if(values, values + kGroupSize, [&](float value) {
    return bits_of(std::abs(value)) == largest;
  });
  const Scaled scaled = start_block(values, extreme / -8, block);
  const auto code = [&](int i) { return std::min(15, static_cast<int>(scaled[i] + 8.5F)); };
  for (int i = 0; i < formats::kHalf; ++i) block[2 + i] = code(i) | code(i + formats::kHalf) << 4;
}

}  // namespace

void encode_row(TensorType type, std::span<const float> values, uint8_t* out) {
  const auto encode = type == TensorType::Q8_0 ? encode_q8_0 : encode_q4_0;
  const int block_bytes = traits_of(type).block_bytes;
  for (size_t i = 0; i < values.size(); i += kGroupSize, out += block_bytes)
    encode(&values[i], out);
}

}  // namespace tessera
