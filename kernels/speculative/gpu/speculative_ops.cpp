// The speculative ops on a GPU.
#include "kernels/device/gpu/gpu_device.h"
#include "kernels/speculative/gpu/speculative.h"

namespace tessera::gpu {

template <>
void execute(GpuDevice& device, const PlaceDraftsOp& op) {
  place_drafts(device.stream(), op);
}

template <>
void execute(GpuDevice& device, const KeepHiddenOp& op) {
  keep_hidden(device.stream(), op, own(op.batch));
}

template <>
void execute(GpuDevice& device, const MtpInputOp& op) {
  join_mtp_input(device.stream(), op, own(op.batch));
}

}  // namespace tessera::gpu
