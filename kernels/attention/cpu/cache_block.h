// One KV head's keys or values in one page; see KvLayer.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/device/types.h"
#include "kernels/quant/blocks.h"
#include "kernels/quant/half.h"

namespace tessera::cpu {

class CacheBlock {
 public:
  CacheBlock(void* array, TensorType type, int head_size, size_t block)
      : data_(static_cast<uint8_t*>(array) + block * cache_block_bytes(type, head_size)),
        elements_(static_cast<size_t>(kPageTokens) * head_size),
        quantised_(type == TensorType::Q8_0) {}

  bool operator==(const CacheBlock&) const = default;
  bool quantised() const { return quantised_; }

  // By index = slot * head size + column.
  uint16_t* halves(size_t index) const { return reinterpret_cast<uint16_t*>(data_) + index; }
  int8_t* codes(size_t index) const { return reinterpret_cast<int8_t*>(data_) + index; }
  uint16_t* scale(size_t index) const {
    return reinterpret_cast<uint16_t*>(data_ + elements_) + index / kGroupSize;
  }
  float value(size_t index) const {
    return quantised_ ? f16_to_float(*scale(index)) * static_cast<float>(*codes(index))
                      : f16_to_float(*halves(index));
  }

 private:
  uint8_t* data_;
  size_t elements_;
  bool quantised_;
};

struct CachePage {
  CacheBlock keys, values;
};

}  // namespace tessera::cpu
