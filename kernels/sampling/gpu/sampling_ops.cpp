// SampleOp on a GPU.
#include "kernels/device/gpu/gpu_device.h"
#include "kernels/sampling/gpu/sample.h"

namespace tessera::gpu {

template <>
void execute(GpuDevice& device, const SampleOp& op) {
  sample(device.stream(), op.logits, op.rows, op.results);
}

}  // namespace tessera::gpu
