// Events, and uploads that do not make the host wait for the stream.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "kernels/device/device.h"
#include "kernels/device/gpu/stream.h"

namespace tessera::gpu {

class GpuEvent final : public Event {
 public:
  // `waits` counts the calls of wait(), from any thread.
  GpuEvent(StreamHandle stream, Timing timing, std::atomic<int64_t>& waits);
  GpuEvent(const GpuEvent&) = delete;
  GpuEvent& operator=(const GpuEvent&) = delete;
  ~GpuEvent() override;

  void record() override;
  bool done() const override;
  void wait() const override;
  double seconds_since(const Event& earlier) const override;

  GPU_API(Event_t) handle() const { return event_; }

 private:
  StreamHandle stream_;
  std::atomic<int64_t>& waits_;
  GPU_API(Event_t) event_ = nullptr;
};

Buffer allocate_pinned(size_t bytes);
void fetch_pinned(Stream& stream, void* to, const void* from, size_t bytes);

// Copies go through a ring of pinned blocks. The host waits only if it laps the device.
class Uploader {
 public:
  Uploader(StreamHandle stream, std::atomic<int64_t>& waits);

  void upload(Stream& stream, void* to, const void* from, size_t bytes);

 private:
  static constexpr size_t kBlockBytes = size_t{4} << 20;

  struct Block {
    Buffer memory;
    std::unique_ptr<GpuEvent> drained;
  };

  std::array<Block, 4> blocks_;
  size_t current_ = 0;
  size_t used_ = 0;
};

}  // namespace tessera::gpu
