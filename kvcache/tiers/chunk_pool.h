// The host tier's memory. Pinning is slow, so a thread takes it a little ahead of need.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "kvcache/tiers/block_copier.h"

namespace tessera {

class ChunkPool {
 public:
  ChunkPool(BlockCopier& copier, size_t bytes);
  ~ChunkPool();
  ChunkPool(const ChunkPool&) = delete;
  ChunkPool& operator=(const ChunkPool&) = delete;

  size_t capacity() const;  // In chunks. It falls if the host runs out of memory.
  size_t used() const { return used_; }

  // Empty if the chunks are beyond the capacity or, unless it may `wait`, not allocated yet.
  std::optional<Chunks> take(size_t count, bool wait);
  void give_back(const Chunks& chunks);

 private:
  void grow();
  void add_slab(std::unique_lock<std::mutex>& lock);

  BlockCopier& copier_;
  size_t slab_chunks_;
  size_t used_ = 0;

  mutable std::mutex mutex_;  // Guards the members down to the next blank line.
  std::condition_variable changed_;
  std::vector<std::shared_ptr<void>> slabs_;
  Chunks free_;
  size_t capacity_;
  size_t allocated_ = 0;
  size_t wanted_ = 0;
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace tessera
