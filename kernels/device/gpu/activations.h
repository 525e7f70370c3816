// An Activations on a GPU: f16 rows, each with a power-of-two unit that keeps outliers in range.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/device/gpu/runtime.h"
#include "kernels/device/types.h"

namespace tessera::gpu {

inline constexpr int kTileCols = 64;

// rms_norm() and to_operand() choose the unit that puts a stored row's length just below
// 2^kLengthBits. That bounds every product with the row, so gated_linear() can choose its result's
// unit before it has computed any of it.
inline constexpr int kLengthBits = 15;

// Element (row, col) is units[row] * values[row * stride + col]. Rows are padded with zeros.
struct HalfRows {
  float* row_scales = nullptr;
  uint16_t* values = nullptr;
  int rows = 0;
  int stride = 0;

  static size_t bytes(int rows, int cols) {
    return scales_bytes(rows) + sizeof(uint16_t) * rows * round_up(cols, kTileCols);
  }

  static HalfRows of(Activations operand) {
    auto* start = static_cast<uint8_t*>(operand.data);
    return {reinterpret_cast<float*>(start),
            reinterpret_cast<uint16_t*>(start + scales_bytes(operand.rows)), operand.rows,
            round_up(operand.cols, kTileCols)};
  }

  constexpr uint16_t* row(int index) const { return values + static_cast<size_t>(index) * stride; }

 private:
  static size_t scales_bytes(int rows) { return round_up<size_t>(sizeof(float) * rows, 256); }
};

}  // namespace tessera::gpu
