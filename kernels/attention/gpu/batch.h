// Plans a step's attention on the host, so that no kernel ever meets a masked tile.
#pragma once

#include <span>
#include <vector>

#include "kernels/attention/gpu/batch_view.h"
#include "kernels/device/device.h"

namespace tessera::gpu {

class GpuBatch final : public Batch {
 public:
  // A short span's keys are split over `multiprocessors`; with 0, nothing is ever split.
  GpuBatch(Device& device, int multiprocessors, HeadShape shape, BatchLimits limits);

  TileCounts assign(std::span<const BatchSpan> spans) override;
  const BatchView& view() const { return view_; }
  std::span<const SpanPlace> spans() const { return spans_; }  // In host memory.

 private:
  int split_count(int split_kv_tiles) const;
  int add_table(std::span<const int32_t> pages, int first, int length);
  void add_span(const BatchSpan& span);
  void split_keys();
  void upload();

  Device& device_;
  int context_;
  bool splits_keys_;
  int blocks_wanted_;  // For each KV head, to keep the memory system busy.
  size_t plan_capacity_;
  Buffer plan_, partial_;
  BatchView view_;

  std::vector<RowPlace> rows_;
  std::vector<SpanPlace> spans_;
  std::vector<StateCheckpoint> checkpoints_;
  std::vector<int32_t> pages_;
  std::vector<QueryTile> prefill_, split_kv_, splits_;
  std::vector<uint8_t> packed_;
};

}  // namespace tessera::gpu
