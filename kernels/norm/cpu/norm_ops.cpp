// The row-wise ops on the CPU.
#include <algorithm>
#include <cmath>

#include "kernels/device/cpu/cpu_device.h"

namespace tessera::cpu {

template <>
void execute(CpuDevice& device, const AddNormedOp& op) {
  const auto& [sum, out] = op;
  device.for_rows(out, [&](int row, int /*thread*/) {
    const float* stream = row_of(sum.stream, row);
    float* result = row_of(out, row);
    device.kernels().normalise({row_of(sum.branch, row), row_of(sum.branch, row + 1)}, sum.norm,
                               result);
    std::transform(stream, stream + out.cols, result, result,
                   [scale = sum.scale](float a, float b) { return scale * (a + b); });
  });
}

template <>
void execute(CpuDevice& device, const RmsNormOp& op) {
  const auto& [x, norm, out, from] = op.x;
  if (from.branch.data != nullptr) device.run(AddNormedOp{from, x});
  device.for_rows(x, [&](int row, int /*thread*/) {
    device.kernels().normalise({row_of(x, row), row_of(x, row + 1)}, norm, row_of(dense(out), row));
  });
}

template <>
void execute(CpuDevice& device, const AddBiasOp& op) {
  const auto& [x, bias] = op;
  device.for_rows(x, [&](int row, int /*thread*/) {
    std::transform(row_of(x, row), row_of(x, row + 1), bias, row_of(x, row), std::plus());
  });
}

template <>
void execute(CpuDevice& device, const ActivateOp& op) {
  const auto& [gate, up, activation, out] = op;
  device.for_rows(gate, [&](int row, int /*thread*/) {
    std::transform(row_of(gate, row), row_of(gate, row + 1), up.row(row), row_of(dense(out), row),
                   [activation](float g, float u) { return activated(activation, g, u); });
  });
}

template <>
void execute(CpuDevice& device, const SquaredReluOp& op) {
  const auto& [x, out] = op;
  device.for_rows(x, [&](int row, int /*thread*/) {
    std::transform(row_of(x, row), row_of(x, row + 1), row_of(dense(out), row), squared_relu);
  });
}

template <>
void execute(CpuDevice& device, const GateOp& op) {
  const auto& [x, gates] = op;
  device.for_rows(dense(x), [&](int row, int /*thread*/) {
    for (int col = 0; col < x.cols; ++col)
      row_of(dense(x), row)[col] /= 1 + std::exp(-gates.row(row)[gates.cols == 1 ? 0 : col]);
  });
}

template <>
void execute(CpuDevice& device, const SoftCapOp& op) {
  const auto& [x, cap] = op;
  device.for_rows(x, [&](int row, int /*thread*/) {
    device.kernels().soft_cap({row_of(x, row), row_of(x, row + 1)}, cap);
  });
}

template <>
void execute(CpuDevice& device, const GatherRowsOp& op) {
  const auto& [x, rows, out] = op;
  device.for_rows(out, [&](int row, int /*thread*/) {
    std::copy_n(row_of(x, rows[row]), x.cols, row_of(out, row));
  });
}

template <>
void execute(CpuDevice& device, const ToActivationsOp& op) {
  device.copy(op.out.data, op.x.data, device.activation_bytes(op.x.rows, op.x.cols));
}

template <>
void execute(CpuDevice& device, const FromActivationsOp& op) {
  device.copy(op.out.data, op.x.data, device.activation_bytes(op.x.rows, op.x.cols));
}

}  // namespace tessera::cpu
