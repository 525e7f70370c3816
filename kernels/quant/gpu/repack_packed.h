// Making tiles from the CPU's packed layout, for a matrix or for some experts of a layer.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/quant/gpu/matrix.h"

namespace tessera::gpu {

// Equal blocks of memory, such as experts. With `indices`, the i-th is block indices[i].
struct Blocks {
  uint8_t* first = nullptr;
  size_t stride = 0;
  const int32_t* indices = nullptr;

  constexpr uint8_t* at(int i) const {
    return first + (indices != nullptr ? indices[i] : i) * stride;
  }
};

// A number of blocks, which perhaps only the device knows.
struct BlockCount {
  int most = 1;
  const int32_t* actual = nullptr;

  constexpr int get() const { return actual != nullptr ? *actual : most; }
};

// Packed rows within a block, and the strips that they become.
struct PackedPart {
  TensorType type = TensorType::F32;
  int lanes = 0;
  size_t row_bytes = 0;
  size_t offset = 0;
  size_t odd_offset = 0;  // Unless it is 0, the rows there alternate with the first ones.
  int rows = 0;           // Of both.
  int cols = 0;
  int segment = 0;  // Its index among the weight's.
  int first_strip = 0;
  int strips = 0;  // With the segment's padding, if the part is its last.
};

// Block i of `from` becomes expert targets[i] of `to`, or else expert i.
void repack(Stream& stream, const PackedPart& part, Blocks from, BlockCount count,
            const Segment& to, const int32_t* targets);

}  // namespace tessera::gpu
