// Activations on a GPU: f16 rows, each with a power-of-two scale that keeps outliers in range.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/device/gpu/runtime.h"
#include "kernels/device/types.h"

namespace tessera::gpu {

inline constexpr int kTileCols = 64;

// RmsNormOp and ToActivationsOp choose the row scale that puts a stored row's L2 norm just below
// 2^kL2NormBits. That bounds every dot product with the row, so GatedGemmOp can choose its output's
// scale before it has computed any of it.
inline constexpr int kL2NormBits = 15;

// Element (row, col) is row_scales[row] * values[row * stride + col]. Rows are padded with zeros.
struct HalfRows {
  float* row_scales = nullptr;
  uint16_t* values = nullptr;
  int rows = 0;
  int stride = 0;

  static size_t bytes(int rows, int cols) {
    return scales_bytes(rows) + sizeof(uint16_t) * rows * round_up(cols, kTileCols);
  }

  static HalfRows of(Activations x) {
    auto* start = static_cast<uint8_t*>(x.data);
    return {reinterpret_cast<float*>(start),
            reinterpret_cast<uint16_t*>(start + scales_bytes(x.rows)), x.rows,
            round_up(x.cols, kTileCols)};
  }

  constexpr uint16_t* row(int index) const { return values + static_cast<size_t>(index) * stride; }

 private:
  static size_t scales_bytes(int rows) { return round_up<size_t>(sizeof(float) * rows, 256); }
};

}  // namespace tessera::gpu
