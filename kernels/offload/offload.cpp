#include "kernels/offload/offload.h"

#include "kernels/quant/packed_layout.h"

namespace tessera {

size_t offloaded_bytes(const HostMatrix& matrix) {
  return cpu::packed_bytes(matrix.type, matrix.rows, matrix.cols);
}

}  // namespace tessera
