// The GEMM ops on a GPU: which of them fuse their norm and their activation.
#include <cmath>
#include <memory>
#include <utility>

#include "kernels/device/gpu/gpu_device.h"
#include "kernels/encoder/gpu/encoder.h"
#include "kernels/gemm/gpu/outputs.h"

namespace tessera::gpu {
namespace {

struct MatrixOrder {
  explicit MatrixOrder(GpuDevice& /*device*/) {}
  std::weak_ptr<MatrixLink> last;
};

void multiply(GpuDevice& device, const HalfRows& x, const Matrix& w, const Output& out,
              const Normed& source = {}, Normed* then = nullptr, BiasedOutput* biased = nullptr) {
  Gemm gemm{x, own(w).segments(), out, source, {}, then, biased};
  Segment first = gemm.segments.front();
  if (out.mode != Output::Mode::kGated && out.stride < w.rows()) {
    first.rows = out.stride;
    gemm.segments = {&first, 1};
  }
  const std::shared_ptr<MatrixLink>& link = own(w).link();
  link->head = {gemm.segments.front(), gemm.strips()};
  if (const auto before = std::exchange(device.state<MatrixOrder>().last, link).lock())
    before->next = link;
  if (const auto next = link->next.lock()) gemm.next = next->head;
  device.multiply(gemm);
}

void multiply_gated(GpuDevice& device, Activations input, const Matrix& w, Activations out,
                    const Normed& source = {}) {
  const HalfRows x = HalfRows::of(input);
  const Output gated = gated_output(own(w), out);
  if (own(w).kind() == GpuMatrix::Kind::kInterleaved) return multiply(device, x, w, gated, source);
  const Tensor both{device.gate_then_up(), x.rows, 2 * w.rows()};
  multiply(device, x, w, plain_output(both, Write::kStore), source);
  finish_gate_then_up(device.stream(), x, both, gated);
}

}  // namespace

template <>
void execute(GpuDevice& device, const GemmOp& op) {
  Normed then = op.then;
  const HalfRows all = HalfRows::of(op.x);
  const HalfRows x{all.row_scales + op.first_row, all.row(op.first_row), op.out.rows, all.stride};
  multiply(device, x, op.w, plain_output(op.out, op.write), {},
           then.x.data != nullptr ? &then : nullptr);
  if (then.x.data != nullptr) device.run(RmsNormOp{then});
}

template <>
void execute(GpuDevice& device, const GatedGemmOp& op) {
  multiply_gated(device, op.x, op.w, op.out);
}

template <>
void execute(GpuDevice& device, const NormGemmOp& op) {
  const auto& [x, w, out] = op;
  if (own(w).kind() != GpuMatrix::Kind::kDiagonal)
    return multiply(device, HalfRows::of(x.workspace), w, plain_output(out, Write::kStore), x);
  device.run(RmsNormOp{x});
  device.run(GemmOp{x.workspace, w, out});
}

template <>
void execute(GpuDevice& device, const NormGatedGemmOp& op) {
  multiply_gated(device, op.x.workspace, op.w, op.out, op.x);
}

template <>
void execute(GpuDevice& device, const BiasGemmOp& op) {
  const std::span segments = own(op.w).segments();
  const float longest_row = std::sqrt(static_cast<float>(op.w.cols())) * segments[0].largest_weight;
  BiasedOutput biased{op.bias, op.nonlinearity, HalfRows::of(op.out),
                      std::exp2(std::ceil(std::log2(longest_row)))};
  multiply(device, HalfRows::of(op.x), op.w, plain_output(op.workspace, Write::kStore), {}, nullptr,
           segments.size() == 1 ? &biased : nullptr);
  if (biased.out.values != nullptr) activate_biased(device.stream(), op);
}

template <>
void execute(GpuDevice& device, const EmbedOp& op) {
  for (const Segment& segment : own(op.table).segments()) embed(device.stream(), segment, op);
}

}  // namespace tessera::gpu
