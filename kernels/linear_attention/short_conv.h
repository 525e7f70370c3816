// ShortConvOp's arguments, as the kernels of every device take them.
#pragma once

#include "kernels/linear_attention/conv_column.h"
#include "kernels/linear_attention/ops.h"

namespace tessera {

struct ShortConv {
  explicit ShortConv(const ShortConvOp& op)
      : inputs{{op.bcx.data + size_t{2} * op.out.cols, op.bcx.rows, op.out.cols, op.bcx.stride},
               op.bcx.data,
               op.state,
               short_conv_log_bytes(op.out.cols)},
        gates{op.bcx.data + op.out.cols, op.bcx.rows, op.out.cols, op.bcx.stride},
        kernel(op.kernel) {}

  template <class Span>
  TESSERA_HOST_DEVICE float result(const Span& span, int row, int col) const {
    const ConvColumn<kShortConvTaps, Span> column(inputs, span, col);
    return gates.row(row)[col] * column.result(kernel, span.position + row - span.row);
  }

  ConvInputs inputs;
  Slice gates;
  const float* kernel;
};

}  // namespace tessera
