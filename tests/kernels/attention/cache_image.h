// One of KvLayer's arrays on the host, written from its description and not from a device's code.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <vector>

#include "kernels/device/types.h"
#include "kernels/quant/half.h"

namespace tessera::test {

inline constexpr size_t kCacheGroup = 32;  // Columns that share a Q8_0 scale.

struct CacheTypes {
  TensorType keys = TensorType::F16;
  TensorType values = TensorType::F16;

  bool quantised() const { return is_quantised(keys) || is_quantised(values); }
  std::string name() const {
    return std::string(traits_of(keys).name).append("/").append(traits_of(values).name);
  }
};

inline constexpr CacheTypes kQuantisedCaches[] = {{TensorType::Q8_0, TensorType::Q8_0},
                                                  {TensorType::Q8_0, TensorType::F16},
                                                  {TensorType::F16, TensorType::Q8_0}};

template <class T>
T largest_magnitude(std::span<T> values) {
  return std::max(std::ranges::max(values), -std::ranges::min(values));
}

// Values are indexed as in an F16 array. Every value and scale starts as NaN.
class CacheImage {
 public:
  static constexpr uint8_t kErased = 0xff;

  CacheImage(TensorType type, int head_size, size_t elements)
      : quantised_(is_quantised(type)),
        block_elements_(static_cast<size_t>(kPageTokens) * head_size),
        block_bytes_(cache_block_bytes(type, head_size)),
        bytes_(elements / block_elements_ * block_bytes_, kErased) {}

  std::vector<uint8_t>& bytes() { return bytes_; }
  const std::vector<uint8_t>& bytes() const { return bytes_; }

  float get(size_t index) const {
    uint16_t half = 0;
    std::memcpy(&half, &bytes_[half_at(index)], sizeof half);
    const float code = quantised_ ? static_cast<int8_t>(bytes_[code_at(index)]) : 1;
    return code * f16_to_float(half);
  }

  // Stores a head, and rounds it to what was stored.
  void store(size_t first, std::span<float> head) {
    uint16_t half = 0;
    for (size_t i = 0; i < head.size(); ++i) {
      if (!quantised_)
        half = float_to_f16(head[i]);
      else if (i % kCacheGroup == 0)
        half = float_to_f16(largest_magnitude(head.subspan(i, kCacheGroup)) / 127);
      std::memcpy(&bytes_[half_at(first + i)], &half, sizeof half);
      if (quantised_) bytes_[code_at(first + i)] = std::lround(head[i] / f16_to_float(half));
    }
    for (size_t i = 0; i < head.size(); ++i) head[i] = get(first + i);
  }

  void erase(size_t index) {
    std::fill_n(&bytes_[half_at(index)], sizeof(uint16_t), kErased);
    if (quantised_) bytes_[code_at(index)] = kErased;
  }

 private:
  size_t code_at(size_t index) const {
    return index / block_elements_ * block_bytes_ + index % block_elements_;
  }
  // The value itself, or its scale.
  size_t half_at(size_t index) const {
    if (!quantised_) return 2 * index;
    return index / block_elements_ * block_bytes_ + block_elements_ +
           2 * (index % block_elements_ / kCacheGroup);
  }

  bool quantised_;
  size_t block_elements_, block_bytes_;
  std::vector<uint8_t> bytes_;
};

}  // namespace tessera::test
