// The GEMM ops on the CPU, which fuses no norm.
#include "kernels/device/cpu/cpu_device.h"

namespace tessera::cpu {

template <>
void execute(CpuDevice& device, const GemmOp& op) {
  const auto& [x, w, out, write, then, first_row] = op;
  device.kernels().gemm({{row_of(dense(x), first_row), out.rows, x.cols}, &own(w), out},
                        write == Write::kAdd ? Epilogue::kAdd : Epilogue::kStore);
  if (then.x.data != nullptr) device.run(RmsNormOp{then});
}

template <>
void execute(CpuDevice& device, const GatedGemmOp& op) {
  const auto& [x, w, out] = op;
  device.kernels().gemm({dense(x), &own(w), dense(out)}, Epilogue::kGate);
}

template <>
void execute(CpuDevice& device, const NormGemmOp& op) {
  device.run(RmsNormOp{op.x});
  device.run(GemmOp{op.x.workspace, op.w, op.out});
}

template <>
void execute(CpuDevice& device, const NormGatedGemmOp& op) {
  device.run(RmsNormOp{op.x});
  device.run(GatedGemmOp{op.x.workspace, op.w, op.out});
}

template <>
void execute(CpuDevice& device, const EmbedOp& op) {
  const Tensor out = op.out;
  device.for_rows(out, [&](int row, int /*thread*/) {
    const Token given = op.tokens[row];
    const int index = (given < 0 ? op.chosen[~given] : given) - op.first_token;
    const std::span values(row_of(out, row), out.cols);
    if (index < 0 || index >= op.table.rows()) return void(std::ranges::fill(values, 0));
    own(op.table).read_row(index, values.data());
    for (float& value : values) value *= op.scale;
  });
}

}  // namespace tessera::cpu
