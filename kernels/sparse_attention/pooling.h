// The arithmetic of compressors and indexers that the CPU and the GPU kernels share.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "kernels/device/host_device.h"
#include "kernels/quant/half.h"
#include "kernels/sparse_attention/compressor_ops.h"

namespace tessera {

// The online softmax of one column of an unfinished row. Tokens are added one by one, so it does
// not matter how a sequence is cut into spans.
struct RunningSoftmax {
  float top = std::numeric_limits<float>::lowest();
  float total = 0;
  float sum = 0;

  TESSERA_HOST_DEVICE void add(float gate, float value) {
    const float smaller = expf(-fabsf(gate - top));
    const bool rises = gate > top;
    total = rises ? fmaf(total, smaller, 1) : total + smaller;
    sum = rises ? fmaf(sum, smaller, value) : fmaf(value, smaller, sum);
    top = rises ? gate : top;
  }

  TESSERA_HOST_DEVICE float mean() const { return sum / total; }
};

// A row pools the tokens in [row_begin(), row_end()).
constexpr int row_begin(const Compressor& compressor, int row) {
  return (compressor.overlap && row > 0 ? row - 1 : row) * compressor.ratio;
}
constexpr int row_end(const Compressor& compressor, int row) {
  return (row + 1) * compressor.ratio;
}

// Where the token at `position` has its input to a row.
constexpr int input_column(const Compressor& compressor, int row, int position) {
  return compressor.overlap && position >= row * compressor.ratio ? compressor.width : 0;
}

// Row b is kept in slot b % open_rows() of the state. This is a slot's row at a position.
constexpr int open_row(const Compressor& compressor, int slot, int position) {
  const int row = position / compressor.ratio;
  return compressor.overlap && row % 2 != slot ? row + 1 : row;
}

// A slot of a state or of its snapshot.
TESSERA_HOST_DEVICE inline RunningSoftmax* open_columns(const Compressor& compressor, void* state,
                                                        int slot) {
  return static_cast<RunningSoftmax*>(state) + static_cast<size_t>(slot) * compressor.width;
}

// One sequence's rows in a compressed cache. It divides once, which is slow on a GPU.
class CompressedRows {
 public:
  constexpr CompressedRows(const KvLayer& cache, int ratio, int width, const int32_t* pages)
      : keys_(cache.keys), pages_(pages), ratio_(ratio), slots_(page_rows(ratio)), width_(width) {}

  TESSERA_HOST_DEVICE uint16_t* operator[](int row) const {
    const size_t page = pages_[page_of_row(row, ratio_)];
    return static_cast<uint16_t*>(keys_) + (page * slots_ + (row & (slots_ - 1))) * width_;
  }

 private:
  void* keys_;
  const int32_t* pages_;
  int ratio_, slots_, width_;
};

// Integers in the order of the scores. Both zeros are one, and NaN has a place too.
TESSERA_HOST_DEVICE inline uint32_t score_rank(float score) {
  const uint32_t bits = bits_of(score + 0.0F);
  return bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}

}  // namespace tessera
