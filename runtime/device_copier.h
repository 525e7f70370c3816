// The BlockCopier over a model's devices. Each copies its own layers' part of a block, on a stream
// beside that of its steps.
#pragma once

#include <deque>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/device/copy_stream.h"
#include "kernels/device/port.h"
#include "kvcache/tiers/block_copier.h"
#include "models/step/cache_memory.h"
#include "runtime/device_threads.h"

namespace tessera {

class DeviceCopier final : public BlockCopier {
 public:
  struct Source {
    Device* device = nullptr;
    std::vector<const CacheMemory*> caches;
  };

  // Thread i of `threads` uses the device of source i, and is idle during this call.
  DeviceCopier(std::span<const Source> sources, DeviceThreads& threads);

  const BlockSizes& sizes() const override { return sizes_; }
  std::string layout() const override { return layout_; }
  size_t spare_memory() const override;
  std::shared_ptr<void> allocate(size_t bytes) override;

  void copy(CopyDirection direction, std::vector<BlockCopy> copies) override;
  void order_steps_after(Ticket ticket) override;
  bool done(Ticket ticket) override;
  void wait(Ticket ticket) override;

 private:
  // What one call copies: rows of a block that lie in the same chunk.
  struct Segment {
    std::byte* on_device = nullptr;  // In block 0.
    size_t block_stride = 0;
    size_t chunk = 0;
    size_t offset = 0;  // In the chunk.
    CopyStream::Rows rows;
  };

  struct Lane {
    std::unique_ptr<CopyStream> stream;
    std::unique_ptr<Port> port;
    std::unique_ptr<Event> launched;
    PerKind<std::vector<Segment>> segments;
  };

  struct Transfer {
    CopyDirection direction = CopyDirection::kToHost;
    std::vector<BlockCopy> copies;
    std::vector<std::unique_ptr<Event>> ended;  // For each lane.
    DeviceThreads::Mark enqueued;
  };

  void add_region(Lane& lane, const BlockRegion& region);
  void enqueue(Transfer& transfer, size_t lane);

  DeviceThreads& threads_;
  BlockSizes sizes_;
  std::string layout_;
  size_t host_cache_bytes_ = 0;
  std::vector<Lane> lanes_;
  std::deque<std::shared_ptr<Transfer>> transfers_;  // Those after ticket ended_.
  Ticket ended_ = 0;
};

}  // namespace tessera
