// The GEMM ops on the CPU, which fuses no norm.
#include "kernels/device/cpu/cpu_device.h"

namespace tessera::cpu {

template <>
void execute(CpuDevice& device, const GemmOp& op) {
  const auto& [x, w, out, write, then] = op;
  device.kernels().gemm({dense(x), &own(w), out},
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
  const auto& [table, tokens, chosen, scale, out] = op;
  device.for_rows(out, [&](int row, int /*thread*/) {
    own(table).read_row(tokens[row] < 0 ? chosen[~tokens[row]] : tokens[row], row_of(out, row));
    for (float& value : std::span(row_of(out, row), out.cols)) value *= scale;
  });
}

}  // namespace tessera::cpu
