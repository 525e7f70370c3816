// A dense matrix in the host's memory.
#pragma once

#include <algorithm>
#include <memory>
#include <span>

#include "kernels/offload/gpu/host_weight.h"
#include "kernels/offload/gpu/pass.h"

namespace tessera::gpu {

class OffloadedMatrix final : public HostWeight {
 public:
  // `loaded` is the GPU's own matrix of these parts, whose tiles go.
  OffloadedMatrix(cpu::CpuDevice& cpu, std::span<const HostMatrix> parts,
                  std::unique_ptr<Matrix> loaded, bool gated);

  // Where its tiles are made for each op. All offloaded weights share that memory.
  void use_tiles(uint8_t* tiles) { on_gpu().relocate(tiles); }

  void run(const OffloadPass& pass, const GemmOp& op);
  void run(const OffloadPass& pass, const GatedGemmOp& op);
  void run(const OffloadPass& pass, const NormGemmOp& op);
  void run(const OffloadPass& pass, const NormGatedGemmOp& op);
  void run(const OffloadPass& pass, const BiasGemmOp& op);

  Sparsity sparsity() const override { return {}; }
  int widest_row() const override { return std::max(on_gpu_->rows(), on_gpu_->cols()); }
  size_t tile_bytes() const override { return on_gpu_->bytes(); }
  std::vector<Transfer> transfers(size_t buffer_bytes) const override;
  void answer(const CpuRequest& request, const Mailbox& box) override;
  size_t exercise(int rows, int round, const Mailbox& box) override;

 private:
  GpuMatrix& on_gpu() const { return static_cast<GpuMatrix&>(*on_gpu_); }
  int rows_to_fetch(const OffloadPass& pass) const;
  bool bring_whole(const OffloadPass& pass);
  void share(const OffloadPass& pass, Activations x, const Output& out);

  std::unique_ptr<Matrix> on_gpu_, on_cpu_;
  bool gated_;
};

}  // namespace tessera::gpu
