// The row-wise ops on a GPU, where all kernel sets share one kernel for each.
#include "kernels/device/gpu/gpu_device.h"
#include "kernels/norm/gpu/rowwise.h"

namespace tessera::gpu {

template <>
void execute(GpuDevice& device, const RmsNormOp& op) {
  normalise(device.queue(), op.x, HalfRows::of(op.x.room));
}

template <>
void execute(GpuDevice& device, const AddNormedOp& op) {
  add_normed(device.queue(), op.sum, op.out);
}

template <>
void execute(GpuDevice& device, const ActivateOp& op) {
  activate(device.queue(), op.gate, op.up, op.activation, HalfRows::of(op.out));
}

template <>
void execute(GpuDevice& device, const GateOp& op) {
  gate(device.queue(), HalfRows::of(op.x), op.gates);
}

template <>
void execute(GpuDevice& device, const SoftCapOp& op) {
  soft_cap(device.queue(), op.x, op.cap);
}

template <>
void execute(GpuDevice& device, const GatherRowsOp& op) {
  gather_rows(device.queue(), op.x, op.rows, op.out);
}

template <>
void execute(GpuDevice& device, const ToActivationsOp& op) {
  device.run(RmsNormOp{{op.x, {}, op.out}});
}

template <>
void execute(GpuDevice& device, const FromActivationsOp& op) {
  widen(device.queue(), HalfRows::of(op.x), op.out);
}

}  // namespace tessera::gpu
