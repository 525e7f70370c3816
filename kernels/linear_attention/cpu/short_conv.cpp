#include "kernels/linear_attention/short_conv.h"

#include "kernels/device/cpu/cpu_device.h"

namespace tessera::cpu {

template <>
void execute(CpuDevice& device, const ShortConvOp& op) {
  const ShortConv conv(op);
  const CpuBatch& batch = own(op.batch);
  const Tensor out = dense(op.out);
  device.for_rows(out, [&](int row, int /*thread*/) {
    for (int col = 0; col < out.cols; ++col)
      row_of(out, row)[col] = conv.result(*batch.rows()[row].span, row, col);
  });
  device.context().pool.run(static_cast<int>(batch.spans().size()), [&](int index, int /*thread*/) {
    const PlacedSpan& span = batch.spans()[index];
    for (int col = 0; col < out.cols; ++col)
      ConvColumn<kShortConvTaps, PlacedSpan>(conv.inputs, span, col)
          .advance(span.checkpoints.data(), span.checkpoints.size());
  });
}

}  // namespace tessera::cpu
