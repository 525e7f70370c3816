// A layer's experts in the host's memory, with some of them cached on the card.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "kernels/moe/gpu/moe.h"
#include "kernels/offload/gpu/expert_cache.h"
#include "kernels/offload/gpu/host_weight.h"
#include "kernels/offload/gpu/pass.h"

namespace tessera::gpu {

// The memory that all layers' lookups share.
struct ExpertScratch {
  int32_t* places = nullptr;
  ExpertMoves* moves = nullptr;
  ExpertCacheCounts* counts = nullptr;
  ExpertCacheCounts* host_counts = nullptr;
};

class OffloadedExperts final : public HostWeight {
 public:
  // `loaded` is the GPU's own layer of these experts. Only its shapes and scales are kept.
  OffloadedExperts(cpu::CpuDevice& cpu, std::span<const HostExpert> experts,
                   const GpuExperts& loaded);

  const ExpertShape& shape() const { return layer_->shape(); }
  size_t slot_bytes() const { return layer_->expert_bytes(); }
  int slots() const { return cache_->held; }

  // Where a whole layer's tiles are made. All offloaded weights share that memory.
  void use_tiles(uint8_t* tiles) { layer_ = layer_->relocated(tiles, shape().count); }
  // Fills a cache of `slots` experts at `memory` with the first ones, through `staging`.
  void start_cache(GpuDevice& device, uint8_t* memory, int slots, uint8_t* staging,
                   const ExpertScratch& scratch);

  void run(const OffloadPass& pass, const MoeOp& op);
  void run(const OffloadPass& pass, const MoeExpertsOp& op);

  Sparsity sparsity() const override { return {shape().top_k, shape().count}; }
  int widest_row() const override { return shape().hidden_size; }
  size_t tile_bytes() const override { return layer_->bytes(); }
  std::vector<Transfer> transfers(size_t buffer_bytes) const override;
  void answer(const CpuRequest& request, const Mailbox& box) override;
  size_t exercise(int rows, int round, const Mailbox& box) override;

 private:
  size_t stride() const { return packed_bytes() / shape().count; }
  std::span<int32_t> held() const;
  std::vector<int32_t> uncached() const;
  void stream_layer(const OffloadPass& pass);
  void gather(Stream& stream, BlockCount count) const;
  void share(const OffloadPass& pass, Activations x, Routes routes, Tensor out, Write write);

  std::unique_ptr<Experts> on_cpu_;
  std::unique_ptr<GpuExperts> layer_, cache_;
  Buffer state_, host_held_;
  ExpertScratch scratch_;
};

}  // namespace tessera::gpu
