// One of KvLayer's arrays on the host, written from its description and not from a device's code.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <vector>

#include "kernels/device/types.h"
#include "kernels/quant/half.h"

namespace tessera::test {

inline constexpr size_t kCacheGroup = 32;  // Columns that share a scale.

struct CacheTypes {
  TensorType keys = TensorType::F16;
  TensorType values = TensorType::F16;

  bool quantised() const { return is_quantised(keys) || is_quantised(values); }
  std::string name() const {
    return std::string(traits_of(keys).name).append("/").append(traits_of(values).name);
  }
};

inline constexpr CacheTypes kQuantisedCaches[] = {
    {TensorType::Q8_0, TensorType::Q8_0}, {TensorType::Q8_0, TensorType::F16},
    {TensorType::F16, TensorType::Q8_0},  {TensorType::Q4_0, TensorType::Q4_0},
    {TensorType::Q8_0, TensorType::Q4_0}, {TensorType::Q4_0, TensorType::BF16},
    {TensorType::BF16, TensorType::BF16}};

template <class T>
T largest_magnitude(std::span<T> values) {
  return std::max(std::ranges::max(values), -std::ranges::min(values));
}

// What queries and keys go through for a quantised cache. It is its own inverse.
template <class T>
void hadamard(std::span<T> values) {
  const std::vector<double> x(values.begin(), values.end());
  for (size_t i = 0; i < x.size(); ++i) {
    double sum = 0;
    for (size_t j = 0; j < kCacheGroup; ++j)
      sum += (std::popcount(i & j) % 2 == 0 ? 1 : -1) * x[i - i % kCacheGroup + j];
    values[i] = sum / std::sqrt(kCacheGroup);
  }
}

// Values are indexed as in an F16 array. Every value and scale starts as NaN.
class CacheImage {
 public:
  static constexpr uint8_t kErased = 0xff;

  CacheImage(TensorType type, int head_size, size_t elements)
      : type_(type),
        quantised_(is_quantised(type)),
        block_elements_(static_cast<size_t>(kPageTokens) * head_size),
        block_bytes_(cache_block_bytes(type, head_size)),
        bytes_(elements / block_elements_ * block_bytes_, kErased) {}

  std::vector<uint8_t>& bytes() { return bytes_; }
  const std::vector<uint8_t>& bytes() const { return bytes_; }

  float get(size_t index) const {
    uint16_t half = 0;
    std::memcpy(&half, &bytes_[half_at(index)], sizeof half);
    if (type_ == TensorType::BF16) return bf16_to_float(half);
    if (!quantised_) return f16_to_float(half);
    const uint8_t byte = bytes_[code_at(index)];
    const int level =
        narrow() ? (is_upper(index) ? byte / 16 : byte % 16) - 8 : static_cast<int8_t>(byte);
    return static_cast<float>(level) * f16_to_float(half);
  }

  // Stores a head, and rounds it to what was stored.
  void store(size_t first, std::span<float> head) {
    uint16_t half = 0;
    for (size_t i = 0; i < head.size(); ++i) {
      if (!quantised_)
        half = type_ == TensorType::F16 ? float_to_f16(head[i]) : float_to_bf16(head[i]);
      else if (i % kCacheGroup == 0)
        half = float_to_f16(scale_of(head.subspan(i, kCacheGroup)));
      std::memcpy(&bytes_[half_at(first + i)], &half, sizeof half);
      if (quantised_) set_level(first + i, std::lround(head[i] / f16_to_float(half)));
    }
    for (size_t i = 0; i < head.size(); ++i) head[i] = get(first + i);
  }

  void erase(size_t index) {
    std::fill_n(&bytes_[half_at(index)], sizeof(uint16_t), kErased);
    if (quantised_) bytes_[code_at(index)] = kErased;
  }

 private:
  bool narrow() const { return type_ == TensorType::Q4_0; }
  static bool is_upper(size_t index) { return index % kCacheGroup >= kCacheGroup / 2; }

  float scale_of(std::span<float> group) const {
    if (!narrow()) return largest_magnitude(group) / 127;
    return std::ranges::max(group, {}, [](float value) { return std::abs(value); }) / -8;
  }

  // The lower nibble must be set first.
  void set_level(size_t index, long level) {
    uint8_t& byte = bytes_[code_at(index)];
    if (narrow()) level = std::min(level, 7L);
    byte = !narrow() ? level : is_upper(index) ? byte % 16 + 16 * (level + 8) : level + 8;
  }
  size_t code_at(size_t index) const {
    const size_t within = index % block_elements_;
    return index / block_elements_ * block_bytes_ +
           (narrow() ? (within - within % kCacheGroup) / 2 + within % (kCacheGroup / 2) : within);
  }
  // The value itself, or its scale.
  size_t half_at(size_t index) const {
    if (!quantised_) return 2 * index;
    return index / block_elements_ * block_bytes_ + block_elements_ / (narrow() ? 2 : 1) +
           2 * (index % block_elements_ / kCacheGroup);
  }

  TensorType type_;
  bool quantised_;
  size_t block_elements_, block_bytes_;
  std::vector<uint8_t> bytes_;
};

}  // namespace tessera::test
