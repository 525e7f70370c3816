// Where values lie in a block of the KV cache (see KvLayer), by index = slot * head size + column.
#pragma once

#include "kernels/device/types.h"

namespace tessera {

inline constexpr int kCacheGroupSize = 32;  // Values that share a scale.

constexpr bool has_scales(TensorType type) {
  return type == TensorType::Q8_0 || type == TensorType::Q4_0;
}

// In bytes. As in GGUF, a Q4_0 group has its first sixteen codes in the low nibbles of its bytes.
constexpr unsigned value_offset(TensorType type, unsigned index) {
  if (type == TensorType::Q4_0) return index / kCacheGroupSize * 16 + index % 16;
  return type == TensorType::Q8_0 ? index : 2 * index;
}

constexpr unsigned nibble_shift(unsigned index) { return index / 16 % 2 * 4; }

constexpr unsigned scale_offset(TensorType type, unsigned head_size, unsigned index) {
  return value_offset(type, kPageTokens * head_size) + index / kCacheGroupSize * 2;
}

// A few columns of a key are far larger than the rest, and their scale would coarsen the rest.
// So each group of a key, and of a query, first takes the orthonormal Walsh-Hadamard transform,
// which spreads them and changes no score.
constexpr bool spreads_keys(const KvLayer& cache) { return has_scales(cache.key_type); }

inline constexpr float kHadamardGain = 0.176776695F;  // 1 / sqrt(kCacheGroupSize)

}  // namespace tessera
