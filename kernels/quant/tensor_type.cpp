#include "kernels/quant/tensor_type.h"

#include <fmt/format.h>

#include <array>
#include <cstring>
#include <stdexcept>

#include "kernels/quant/blocks.h"
#include "kernels/quant/half.h"

namespace tessera {

void require_weights(const HostMatrix& matrix) {
  const TypeTraits traits = traits_of(matrix.type);
  if (matrix.type == kIndexType.type)
    throw std::runtime_error(fmt::format("a matrix of weights cannot be of type {}", traits.name));
  if (matrix.cols % traits.block_weights != 0)
    throw std::runtime_error(
        fmt::format("rows of {} weights are not whole blocks of {}", matrix.cols, traits.name));
}

std::vector<HostMatrix> equal_runs(const HostMatrix& matrix, int count) {
  if (count < 1 || matrix.rows % count != 0)
    throw std::runtime_error(
        fmt::format("{} rows do not make {} equal blocks", matrix.rows, count));
  std::vector<HostMatrix> runs(count, {matrix.type, matrix.rows / count, matrix.cols});
  for (size_t i = 0; i < runs.size(); ++i) runs[i].data = matrix.data + i * runs[i].bytes();
  return runs;
}

void decode_row(const HostMatrix& matrix, int row, float* out) {
  const uint8_t* bytes = matrix.data + row * matrix.row_bytes();
  if (matrix.type == TensorType::F32) {
    std::memcpy(out, bytes, matrix.row_bytes());
  } else if (matrix.type == TensorType::I32) {
    for (int i = 0; i < matrix.cols; ++i, bytes += 4)
      out[i] = static_cast<float>(static_cast<int32_t>(formats::u32_at(bytes)));
  } else if (matrix.type == TensorType::FP8) {
    static const auto levels = [] {
      std::array<float, 256> table{};
      for (int code = 0; code < 256; ++code) table[code] = formats::e4m3_to_float(code);
      return table;
    }();
    for (int i = 0; i < matrix.cols; i += kFp8Type.block_weights, bytes += kFp8Type.block_bytes) {
      const float scale = formats::fp8_scale(bytes);
      for (int j = 0; j < kFp8Type.block_weights; ++j)
        out[i + j] = levels[formats::fp8_codes(bytes)[j]] * scale;
    }
  } else if (!is_quantised(matrix.type)) {
    const bool f16 = matrix.type == TensorType::F16;
    for (int i = 0; i < matrix.cols; ++i, bytes += 2)
      out[i] = f16 ? formats::f16_at(bytes) : bf16_to_float(formats::u16_at(bytes));
  } else {
    const Levels levels = levels_of(matrix.type);
    for (int index = 0; index < matrix.cols / kGroupSize; ++index, out += kGroupSize) {
      const Group group = unpack_group(matrix.type, bytes, index);
      for (int i = 0; i < kGroupSize; ++i) out[i] = weight_of(group, levels, i);
    }
  }
}

}  // namespace tessera
