// Events, and uploads that do not make the host wait for the queue.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "kernels/device.h"
#include "kernels/gpu/runtime.h"

namespace tessera::gpu {

class GpuEvent final : public Event {
 public:
  GpuEvent(Stream stream, std::atomic<int64_t>& waits);  // Any thread's wait() is counted.
  GpuEvent(const GpuEvent&) = delete;
  GpuEvent& operator=(const GpuEvent&) = delete;
  ~GpuEvent() override;

  void record() override;
  bool done() const override;
  void wait() const override;
  double seconds_since(const Event& earlier) const override;

  int card() const { return card_; }  // The one that was selected when it was made.
  Stream stream() const { return stream_; }
  GPU_API(Event_t) handle() const { return event_; }

 private:
  int card_ = 0;
  Stream stream_;
  std::atomic<int64_t>& waits_;
  GPU_API(Event_t) event_ = nullptr;
};

Buffer allocate_pinned(size_t bytes);

// Copies go through a ring of pinned blocks. The host waits only if it laps the device.
class Uploader {
 public:
  Uploader(Stream stream, std::atomic<int64_t>& waits);

  void upload(void* to, const void* from, size_t bytes);

 private:
  static constexpr size_t kBlockBytes = size_t{4} << 20;

  struct Block {
    Buffer memory;
    std::unique_ptr<GpuEvent> drained;
  };

  Stream stream_;
  std::array<Block, 4> blocks_;
  size_t current_ = 0;
  size_t used_ = 0;
};

}  // namespace tessera::gpu
