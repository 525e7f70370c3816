#include "runtime/device_copier.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <thread>
#include <utility>

#include "kernels/device/host.h"
#include "runtime/memory/sizing.h"

namespace tessera {
namespace {

constexpr size_t kMinChunkBytes = 4096;
constexpr size_t kKeptFreeBytes = size_t{256} << 20;

// Most blocks are pages, so a chunk is just one of those.
size_t chunk_bytes(std::span<const DeviceCopier::Source> sources) {
  size_t bytes = 0;
  for (const DeviceCopier::Source& source : sources)
    for (const CacheMemory* cache : source.caches)
      for (const BlockRegion& region : cache->regions())
        bytes += region.kind == BlockKind::kPage ? region.rows * region.bytes : 0;
  return std::max(bytes, kMinChunkBytes);
}

}  // namespace

DeviceCopier::DeviceCopier(std::span<const Source> sources, DeviceThreads& threads)
    : threads_(threads), sizes_{.chunk = chunk_bytes(sources)} {
  for (const auto& [device, caches] : sources) {
    Lane& lane = lanes_.emplace_back(
        Lane{device->open_copy_stream(), device->open_port(), device->create_event(Timing::kOff)});
    for (const CacheMemory* cache : caches) {
      for (const BlockRegion& region : cache->regions()) {
        add_region(lane, region);
        layout_ +=
            fmt::format("{}:{}x{} ", fmt::underlying(region.kind), region.rows, region.bytes);
        host_cache_bytes_ += is_gpu(device->info()) ? 0 : region.rows * region.pitch;
      }
      layout_ += "; ";
    }
  }
}

// In host memory a block is its regions' rows, one after the other, cut into chunks.
void DeviceCopier::add_region(Lane& lane, const BlockRegion& region) {
  size_t& placed = sizes_.bytes[region.kind];
  for (size_t done = 0; done < region.rows * region.bytes;) {
    const size_t row = done / region.bytes;
    const size_t column = done % region.bytes;
    const size_t room = sizes_.chunk - placed % sizes_.chunk;
    const size_t bytes = std::min(region.bytes - column, room);
    const size_t rows = bytes == region.bytes ? std::min(region.rows - row, room / bytes) : 1;
    lane.segments[region.kind].push_back({region.data + row * region.pitch + column,
                                          region.bytes,
                                          placed / sizes_.chunk,
                                          placed % sizes_.chunk,
                                          {rows, bytes, region.pitch}});
    done += rows * bytes;
    placed += rows * bytes;
  }
}

// The CPU's own cache counts as free until it is touched.
size_t DeviceCopier::spare_memory() const {
  const size_t free = cpu::Host().free_memory();
  return free - std::min(free, host_cache_bytes_);
}

std::shared_ptr<void> DeviceCopier::allocate(size_t bytes) {
  if (cpu::Host().free_memory() < bytes + kKeptFreeBytes)
    throw std::runtime_error("the host is short of memory");
  Buffer memory = cpu::allocate_dense(bytes);
  for (const Lane& lane : lanes_)
    if (Buffer pinned = lane.stream->pin(memory, bytes)) return pinned;
  return memory;
}

void DeviceCopier::copy(CopyDirection direction, std::vector<BlockCopy> copies) {
  done(ended_ + transfers_.size());  // Frees the transfers that have ended.
  const auto transfer = std::make_shared<Transfer>(Transfer{direction, std::move(copies)});
  transfer->ended.resize(lanes_.size());
  transfers_.push_back(transfer);
  for (size_t i = 0; i < lanes_.size(); ++i)
    threads_.post(static_cast<int>(i), [this, transfer, i] { enqueue(*transfer, i); });
  transfer->enqueued = threads_.mark();
}

void DeviceCopier::enqueue(Transfer& transfer, size_t lane) {
  const auto& [stream, port, launched, segments] = lanes_[lane];
  launched->record();
  stream->await(*launched);
  for (const auto& [block, chunks] : transfer.copies) {
    for (const Segment& segment : segments[block.kind]) {
      std::byte* const on_device = segment.on_device + block.index * segment.block_stride;
      std::byte* const on_host = chunks[segment.chunk] + segment.offset;
      if (transfer.direction == CopyDirection::kToHost)
        stream->deposit_rows(on_host, on_device, segment.rows);
      else
        stream->fetch_rows(on_device, on_host, segment.rows);
    }
  }
  transfer.ended[lane] = stream->create_event(Timing::kOff);
  transfer.ended[lane]->record();
}

void DeviceCopier::order_steps_after(Ticket ticket) {
  if (done(ticket)) return;
  for (size_t i = 0; i < lanes_.size(); ++i)
    threads_.post(static_cast<int>(i), [this, transfer = transfers_.at(ticket - ended_ - 1), i] {
      lanes_[i].port->await(*transfer->ended[i]);
    });
}

bool DeviceCopier::done(Ticket ticket) {
  for (; ended_ < ticket; ++ended_, transfers_.pop_front()) {
    const Transfer& oldest = *transfers_.at(0);
    if (!threads_.reached(oldest.enqueued) ||
        std::ranges::count_if(oldest.ended, [](const auto& event) { return !event->done(); }) > 0)
      return false;
  }
  return true;
}

void DeviceCopier::wait(Ticket ticket) {
  while (!done(ticket)) std::this_thread::sleep_for(kPollInterval);
}

}  // namespace tessera
