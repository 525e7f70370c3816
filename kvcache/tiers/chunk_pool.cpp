#include "kvcache/tiers/chunk_pool.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <exception>

namespace tessera {
namespace {

constexpr size_t kSlabBytes = size_t{32} << 20;
constexpr size_t kLead = 4;  // Allocation runs ahead by what is in use, up to 1 / kLead of all.

}  // namespace

ChunkPool::ChunkPool(BlockCopier& copier, size_t bytes)
    : copier_(copier),
      slab_chunks_(std::max<size_t>(kSlabBytes / copier.sizes().chunk, 1)),
      capacity_(bytes / copier.sizes().chunk) {
  if (capacity_ > slab_chunks_) {
    thread_ = std::thread([this] { grow(); });
  } else if (capacity_ > 0) {
    std::unique_lock lock(mutex_);
    add_slab(lock);
  }
}

ChunkPool::~ChunkPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

size_t ChunkPool::capacity() const {
  const std::lock_guard lock(mutex_);
  return capacity_;
}

std::optional<Chunks> ChunkPool::take(size_t count, bool wait) {
  std::unique_lock lock(mutex_);
  const size_t needed = used_ + count;
  wanted_ = std::max(wanted_, needed + std::min(needed, capacity_ / kLead));
  if (allocated_ < std::min(wanted_, capacity_)) changed_.notify_all();
  if (wait) changed_.wait(lock, [&] { return allocated_ >= needed || capacity_ < needed; });
  if (allocated_ < needed) return std::nullopt;
  Chunks chunks(free_.end() - static_cast<ptrdiff_t>(count), free_.end());
  free_.resize(free_.size() - count);
  used_ = needed;
  return chunks;
}

void ChunkPool::give_back(const Chunks& chunks) {
  const std::lock_guard lock(mutex_);
  free_.insert(free_.end(), chunks.begin(), chunks.end());
  used_ -= chunks.size();
}

void ChunkPool::grow() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return stopping_ || allocated_ < std::min(wanted_, capacity_); });
    if (stopping_) return;
    add_slab(lock);
    changed_.notify_all();
  }
}

void ChunkPool::add_slab(std::unique_lock<std::mutex>& lock) {
  const size_t chunk = copier_.sizes().chunk;
  const size_t count = std::min(slab_chunks_, capacity_ - allocated_);
  try {
    lock.unlock();
    std::shared_ptr<void> slab = copier_.allocate(count * chunk);
    lock.lock();
    auto* memory = static_cast<std::byte*>(slabs_.emplace_back(std::move(slab)).get());
    Chunks fresh(count);
    for (size_t i = 0; i < count; ++i) fresh[i] = memory + i * chunk;
    free_.insert(free_.begin(), fresh.begin(), fresh.end());
    allocated_ += count;
  } catch (const std::exception& error) {
    if (!lock.owns_lock()) lock.lock();
    capacity_ = allocated_;
    spdlog::warn("the prompt cache in RAM stays at {} MiB: {}", allocated_ * chunk >> 20,
                 error.what());
  }
}

}  // namespace tessera
