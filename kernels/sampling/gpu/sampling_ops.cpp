// The sampling ops on a GPU.
#include "kernels/device/gpu/gpu_device.h"
#include "kernels/sampling/gpu/sample.h"

namespace tessera::gpu {

template <>
void execute(GpuDevice& device, const SampleOp& op) {
  sample(device.stream(), op);
}

template <>
void execute(GpuDevice& device, const VerifyOp& op) {
  verify(device.stream(), op);
}

}  // namespace tessera::gpu
