// The GEMM ops on a GPU: which of them fuse their norm and their activation.
#include "kernels/device/gpu/gpu_device.h"

namespace tessera::gpu {
namespace {

Output plain_output(Tensor out, Write write) {
  return {write == Write::kAdd ? Output::Mode::kAdd : Output::Mode::kStore, out.data, out.cols};
}

Output gated_output(const Matrix& w, Activations out) {
  return {.mode = Output::Mode::kGated,
          .gated = HalfRows::of(out),
          .gain = own(w).gain(),
          .activation = own(w).activation()};
}

}  // namespace

template <>
void execute(GpuDevice& device, const GemmOp& op) {
  device.multiply({HalfRows::of(op.x), own(op.w).segments(), plain_output(op.out, op.write)});
}

template <>
void execute(GpuDevice& device, const GatedGemmOp& op) {
  const auto& [x, w, out] = op;
  const Output gated = gated_output(w, out);
  if (own(w).kind() == GpuMatrix::Kind::kInterleaved)
    return device.multiply({HalfRows::of(x), own(w).segments(), gated});
  const Tensor both{device.gate_then_up(), x.rows, 2 * w.rows()};
  device.run(GemmOp{x, w, both});
  finish_gate_then_up(device.stream(), HalfRows::of(x), both, gated);
}

template <>
void execute(GpuDevice& device, const NormGemmOp& op) {
  const auto& [x, w, out] = op;
  if (own(w).kind() != GpuMatrix::Kind::kDiagonal)
    return device.multiply(
        {HalfRows::of(x.workspace), own(w).segments(), plain_output(out, Write::kStore), x});
  device.run(RmsNormOp{x});
  device.run(GemmOp{x.workspace, w, out});
}

template <>
void execute(GpuDevice& device, const NormGatedGemmOp& op) {
  const auto& [x, w, out] = op;
  if (own(w).kind() == GpuMatrix::Kind::kInterleaved)
    return device.multiply({HalfRows::of(x.workspace), own(w).segments(), gated_output(w, out), x});
  device.run(RmsNormOp{x});
  device.run(GatedGemmOp{x.workspace, w, out});
}

template <>
void execute(GpuDevice& device, const EmbedOp& op) {
  for (const Segment& segment : own(op.table).segments())
    embed(device.stream(), segment, op.tokens, op.chosen, op.scale, op.out);
}

}  // namespace tessera::gpu
