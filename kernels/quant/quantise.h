// From floats to the two formats that need no search, with the rounding of llama.cpp's reference.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "kernels/quant/blocks.h"
#include "kernels/quant/half.h"
#include "kernels/quant/tensor_type.h"

namespace tessera {

// The largest magnitude among kGroupSize values, or NaN: as an integer, that is the largest of all.
inline float largest_in_group(const float* values) {
  uint32_t largest = 0;
  for (int i = 0; i < kGroupSize; ++i) largest = std::max(largest, bits_of(values[i]) & 0x7fffffff);
  return float_from_bits(largest);
}

// `type` is Q8_0 or Q4_0, and `values` whole groups. A group that is not finite stays so.
void encode_row(TensorType type, std::span<const float> values, uint8_t* out);

}  // namespace tessera
