// Reads every quantised format into one common form, from which each device packs its own layout.
#pragma once

#include <cstdint>

#include "kernels/host_device.h"
#include "kernels/tensor_type.h"

namespace tessera {

inline constexpr int kGroupSize = 32;

// 32 consecutive weights of a row. With h = i / 16,
//   weight[i] = d * scale[h] * level(codes[i]) - dmin * min[h]
// d and dmin hold for the format's whole block. Formats with one level of scales have scale = 1,
// and min = 1 if they have a minimum, else 0.
struct Group {
  uint8_t codes[kGroupSize];
  float d, dmin;
  int scale[2], min[2];
};

// What a format's codes stand for: table[code] if it has a table, else code - zero.
struct Levels {
  int bits;  // Every code is below 1 << bits. At most 4 with a table.
  int zero;
  bool has_table;
  int8_t table[16];
};

TESSERA_HOST_DEVICE constexpr Levels levels_of(TensorType type);

// Group `index` of the row that starts at `row`, which needs no alignment.
TESSERA_HOST_DEVICE inline Group unpack_group(TensorType type, const uint8_t* row, int index);

}  // namespace tessera
