// The row-wise ops on a GPU, where all kernel sets share one kernel for each.
#include "kernels/device/gpu/gpu_device.h"
#include "kernels/norm/gpu/rowwise.h"

namespace tessera::gpu {

template <>
void execute(GpuDevice& device, const RmsNormOp& op) {
  normalise(device.stream(), op.x, HalfRows::of(op.x.workspace));
}

template <>
void execute(GpuDevice& device, const AddNormedOp& op) {
  add_normed(device.stream(), op.sum, op.out);
}

template <>
void execute(GpuDevice& device, const AddBiasOp& op) {
  add_bias(device.stream(), op.x, op.bias);
}

template <>
void execute(GpuDevice& device, const ActivateOp& op) {
  activate(device.stream(), op.gate, op.up, op.activation, HalfRows::of(op.out));
}

template <>
void execute(GpuDevice& device, const SquaredReluOp& op) {
  square_positives(device.stream(), op.x, HalfRows::of(op.out));
}

template <>
void execute(GpuDevice& device, const GateOp& op) {
  gate(device.stream(), HalfRows::of(op.x), op.gates);
}

template <>
void execute(GpuDevice& device, const SoftCapOp& op) {
  soft_cap(device.stream(), op.x, op.cap);
}

template <>
void execute(GpuDevice& device, const GatherRowsOp& op) {
  gather_rows(device.stream(), op.x, op.rows, op.out);
}

template <>
void execute(GpuDevice& device, const ToActivationsOp& op) {
  device.run(RmsNormOp{{op.x, {}, op.out}});
}

template <>
void execute(GpuDevice& device, const FromActivationsOp& op) {
  widen(device.stream(), HalfRows::of(op.x), op.out);
}

}  // namespace tessera::gpu
