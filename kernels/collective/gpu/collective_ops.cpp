#include "kernels/collective/gpu/collectives.h"
#include "kernels/device/gpu/gpu_device.h"

namespace tessera::gpu {

template <>
void execute(GpuDevice& device, const AllReduceOp& op) {
  all_reduce(device.stream(), op);
}

template <>
void execute(GpuDevice& device, const AllGatherOp& op) {
  all_gather(device.stream(), op);
}

template <>
void execute(GpuDevice& device, const SumActivationsOp& op) {
  sum_activations(device.stream(), op);
}

}  // namespace tessera::gpu
