// One KV head's keys or values in one page; see KvLayer.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/attention/cache_format.h"
#include "kernels/quant/blocks.h"
#include "kernels/quant/half.h"

namespace tessera::cpu {

class CacheBlock {
 public:
  CacheBlock(void* array, TensorType type, int head_size, size_t block)
      : data_(static_cast<uint8_t*>(array) + block * cache_block_bytes(type, head_size)),
        type_(type),
        head_size_(head_size) {}

  bool operator==(const CacheBlock&) const = default;
  TensorType type() const { return type_; }

  // By index = slot * head size + column.
  uint16_t* halves(size_t index) const { return reinterpret_cast<uint16_t*>(data_) + index; }
  int8_t* codes(size_t index) const {
    return reinterpret_cast<int8_t*>(data_) + value_offset(type_, index);
  }
  uint16_t* scale(size_t index) const {
    return reinterpret_cast<uint16_t*>(data_ + scale_offset(type_, head_size_, index));
  }
  float value(size_t index) const {
    if (type_ == TensorType::F16) return f16_to_float(*halves(index));
    if (type_ == TensorType::BF16) return bf16_to_float(*halves(index));
    const int level =
        type_ == TensorType::Q8_0 ? *codes(index) : (*codes(index) >> nibble_shift(index) & 15) - 8;
    return f16_to_float(*scale(index)) * static_cast<float>(level);
  }

 private:
  uint8_t* data_;
  TensorType type_;
  int head_size_;
};

struct CachePage {
  CacheBlock keys, values;
};

}  // namespace tessera::cpu
