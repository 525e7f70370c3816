#include "kernels/offload/gpu/offloaded_matrix.h"

#include <cmath>
#include <utility>

#include "kernels/encoder/gpu/encoder.h"
#include "kernels/gemm/gpu/outputs.h"
#include "kernels/offload/gpu/copy_blocks.h"

namespace tessera::gpu {
namespace {

size_t total_bytes(std::span<const HostMatrix> parts) {
  size_t total = 0;
  for (const HostMatrix& part : parts) total += offloaded_bytes(part);
  return total;
}

}  // namespace

OffloadedMatrix::OffloadedMatrix(cpu::CpuDevice& cpu, std::span<const HostMatrix> parts,
                                 std::unique_ptr<Matrix> loaded, bool gated)
    : HostWeight(cpu, total_bytes(parts)), on_gpu_(std::move(loaded)), gated_(gated) {
  on_cpu_ = pack([&] {
    return gated ? cpu.load_gated(parts[0], parts[1], on_gpu().activation())
                 : cpu.load_matrix(parts);
  });
  add_parts(parts, on_gpu().segments(), on_gpu().kind() == GpuMatrix::Kind::kInterleaved);
}

void OffloadedMatrix::run(const OffloadPass& pass, const GemmOp& op) {
  if (bring_whole(pass)) return pass.device.run(GemmOp{op.x, on_gpu(), op.out, op.write, op.then});
  share(pass, op.x, plain_output(op.out, op.write));
  if (op.then.x.data != nullptr) pass.device.run(RmsNormOp{op.then});
}

void OffloadedMatrix::run(const OffloadPass& pass, const GatedGemmOp& op) {
  if (bring_whole(pass)) return pass.device.run(GatedGemmOp{op.x, on_gpu(), op.out});
  share(pass, op.x, gated_output(on_gpu(), op.out));
}

void OffloadedMatrix::run(const OffloadPass& pass, const BiasGemmOp& op) {
  run(pass, GemmOp{op.x, op.w, op.workspace});
  activate_biased(pass.device.stream(), op);
}

void OffloadedMatrix::run(const OffloadPass& pass, const NormGemmOp& op) {
  if (bring_whole(pass)) return pass.device.run(NormGemmOp{op.x, on_gpu(), op.out});
  pass.device.run(RmsNormOp{op.x});
  share(pass, op.x.workspace, plain_output(op.out, Write::kStore));
}

void OffloadedMatrix::run(const OffloadPass& pass, const NormGatedGemmOp& op) {
  if (bring_whole(pass)) return pass.device.run(NormGatedGemmOp{op.x, on_gpu(), op.out});
  pass.device.run(RmsNormOp{op.x});
  share(pass, op.x.workspace, gated_output(on_gpu(), op.out));
}

// Makes all the tiles, unless the CPU has a share.
bool OffloadedMatrix::bring_whole(const OffloadPass& pass) {
  const auto tile = [&](uint8_t* staged) {
    make_tiles(pass.device.stream(), parts_, {staged}, {}, on_gpu().segments(), nullptr);
  };
  if (pass.streams) {
    pass.streamer.receive(*this, [&](const Transfer& /*all*/, uint8_t* staged) { tile(staged); });
    return true;
  }
  if (rows_to_fetch(pass) < on_gpu().rows()) return false;
  copy_blocks(pass.device.stream(), {pass.streamer.staging()}, {mapped()}, {}, packed_bytes());
  tile(pass.streamer.staging());
  return true;
}

// Either all rows, or whole panels of the first part. A gate and an up projection of two types have
// no first rows in common.
int OffloadedMatrix::rows_to_fetch(const OffloadPass& pass) const {
  const int all = on_gpu().rows();
  const auto wanted = static_cast<int>(std::lround(pass.link_share * all));
  if (wanted == all) return all;
  if (on_gpu().kind() == GpuMatrix::Kind::kGateThenUp) return 0;
  const int most = std::min(gated_ ? all : parts_.front().rows, all - 1);
  return std::min(wanted + kPanelRows / 2, most) / kPanelRows * kPanelRows;
}

void OffloadedMatrix::share(const OffloadPass& pass, Activations x, const Output& out) {
  Stream& stream = pass.device.stream();
  const HalfRows input = HalfRows::of(x);
  const int fetched = rows_to_fetch(pass);
  post(stream, pass.mailbox, {pass.weight, x.rows, x.cols, fetched}, input);
  if (fetched > 0) {
    PackedPart part = parts_.front();
    Segment segment = on_gpu().segments().front();
    segment.rows = part.rows = (gated_ ? 2 : 1) * fetched;
    part.strips = segment.strips();
    uint8_t* staged = pass.streamer.staging();
    copy_blocks(stream, {staged, part.odd_offset}, {mapped(), part.odd_offset}, {gated_ ? 2 : 1},
                fetched * part.row_bytes);
    make_tiles(stream, {&part, 1}, {staged}, {}, {&segment, 1}, nullptr);
    pass.device.multiply({input, {&segment, 1}, out});
  }
  collect(stream, pass.mailbox, input, fetched, on_gpu().rows(), out);
}

std::vector<Transfer> OffloadedMatrix::transfers(size_t /*buffer_bytes*/) const {
  return {Transfer{{data(), packed_bytes()}}};
}

void OffloadedMatrix::answer(const CpuRequest& request, const Mailbox& box) {
  cpu_.kernels().gemm({.x = {box.input, request.rows, request.cols},
                       .w = &cpu::own(*on_cpu_),
                       .out = {box.output, request.rows, on_cpu_->rows()},
                       .first_col = request.first_col},
                      gated_ ? cpu::Epilogue::kGate : cpu::Epilogue::kStore);
}

size_t OffloadedMatrix::exercise(int rows, int /*round*/, const Mailbox& box) {
  answer({.rows = rows, .cols = on_cpu_->cols()}, box);
  return packed_bytes();
}

}  // namespace tessera::gpu
