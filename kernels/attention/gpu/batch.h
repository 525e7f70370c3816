// Plans a step's attention, so that no kernel ever meets a masked tile. The host plans prefill
// tiles. A kernel plans the rest, whose positions the host need not know.
#pragma once

#include <span>
#include <vector>

#include "kernels/attention/gpu/batch_view.h"
#include "kernels/attention/gpu/plan.h"
#include "kernels/device/device.h"

namespace tessera::gpu {

class GpuDevice;

class GpuBatch final : public Batch {
 public:
  GpuBatch(GpuDevice& device, HeadShape shape, BatchLimits limits);

  TileCounts assign(std::span<const BatchSpan> spans) override;
  const BatchView& view() const { return view_; }
  std::span<const SpanPlace> spans() const { return spans_; }  // In host memory.

 private:
  int extend_table(const BatchSpan& span, std::span<const int32_t> pages, int table);
  void add_span(const BatchSpan& span);
  void add_prefill_tiles(const SpanPlace& span, int first, int end, bool bidirectional);
  void pad_ragged_spans();
  void upload();

  GpuDevice& device_;
  BatchLimits limits_;
  int max_blocks_;  // Of split-KV attention, for each KV head.
  Buffer tables_, uploaded_, rows_, split_kv_, splits_, partial_;
  BatchView view_;
  StepPlan plan_;

  std::vector<SpanPlace> spans_;
  std::vector<SpanSource> sources_;
  std::vector<StateCheckpoint> checkpoints_;
  std::vector<ImageRange> images_;
  std::vector<TableEntry> entries_;
  std::vector<QueryTile> prefill_;
  int64_t visited_ = 0;
  std::vector<uint8_t> packed_;
};

}  // namespace tessera::gpu
