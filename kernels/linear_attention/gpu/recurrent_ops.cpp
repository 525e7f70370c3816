#include "kernels/device/gpu/gpu_device.h"
#include "kernels/linear_attention/gpu/recurrent.h"

namespace tessera::gpu {

template <>
void execute(GpuDevice& device, const ShortConvOp& op) {
  run_short_conv(device.stream(), ShortConv(op), own(op.batch), HalfRows::of(op.out));
}

template <>
void execute(GpuDevice& device, const MambaOp& op) {
  run_mamba(device.stream(), MambaPass(op), own(op.batch), HalfRows::of(op.out));
}

}  // namespace tessera::gpu
