// Conversions between f32 and the bits of the 16-bit float formats, on the host and on a device.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/device/host_device.h"

namespace tessera {

TESSERA_HOST_DEVICE inline float float_from_bits(uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

TESSERA_HOST_DEVICE inline uint32_t bits_of(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

TESSERA_HOST_DEVICE inline float f16_to_float(uint16_t half) {
  const uint32_t sign = (half & 0x8000U) << 16;
  const uint32_t magnitude = half & 0x7fffU;
  if (magnitude < 0x400)  // Subnormal.
    return float_from_bits(sign | bits_of(static_cast<float>(magnitude) * 0x1p-24F));
  const uint32_t rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  return float_from_bits(sign | ((magnitude << 13) + (rebias << 23)));
}

// Rounds to nearest, ties to even.
TESSERA_HOST_DEVICE inline uint16_t float_to_f16(float value) {
  const uint32_t sign = bits_of(value) >> 16 & 0x8000;
  const uint32_t magnitude = bits_of(value) & 0x7fffffff;
  if (magnitude > 0x7f800000) return sign | 0x7e00;
  if (magnitude >= bits_of(65520.0F)) return sign | 0x7c00;
  // A float just above 1/2 has the spacing of f16's subnormals, so the addition rounds.
  if (magnitude < bits_of(0x1p-14F))
    return sign | (bits_of(float_from_bits(magnitude) + 0.5F) - bits_of(0.5F));
  const uint32_t rounded = magnitude + 0xfff + (magnitude >> 13 & 1);
  return sign | (rounded - ((127 - 15) << 23)) >> 13;
}

TESSERA_HOST_DEVICE inline float bf16_to_float(uint16_t half) {
  return float_from_bits(static_cast<uint32_t>(half) << 16);
}

// Rounds to nearest, ties to even.
TESSERA_HOST_DEVICE inline uint16_t float_to_bf16(float value) {
  const uint32_t bits = bits_of(value);
  if ((bits & 0x7fffffff) > 0x7f800000) return bits >> 16 | 0x40;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace tessera
