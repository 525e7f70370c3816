#include "kernels/tensor_type.h"

#include <cstring>

#include "kernels/blocks.h"
#include "kernels/half.h"

namespace tessera {

void decode_row(const HostMatrix& matrix, int row, float* out) {
  const uint8_t* bytes = matrix.data + row * matrix.row_bytes();
  if (matrix.type == TensorType::F32) {
    std::memcpy(out, bytes, matrix.row_bytes());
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
