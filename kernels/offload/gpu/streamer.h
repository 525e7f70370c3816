// Streams offloaded weights to the card ahead of their ops, through a ring of staging buffers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <unordered_map>

#include "kernels/device/copy_stream.h"
#include "kernels/device/gpu/gpu_device.h"
#include "kernels/device/port.h"
#include "kernels/offload/gpu/host_weight.h"
#include "kernels/offload/offload.h"

namespace tessera::gpu {

class Streamer {
 public:
  Streamer(GpuDevice& device, size_t bytes);

  // All the buffers as one, for the device's own kernels between stop() and the next receive().
  uint8_t* staging() const { return static_cast<uint8_t*>(memory_.get()); }

  // Every prefill pass uses the weights in one order. The streamer learns it from these calls.
  void begin_pass() { previous_ = nullptr; }
  void note_use(const HostWeight& weight);

  // Calls consume(transfer, staged) for each of the weight's transfers, to enqueue the kernels that
  // read it. The weights that follow are sent meanwhile. Unless this one already is on its way,
  // the call first waits for the device.
  using Consume = std::function<void(const Transfer&, uint8_t*)>;
  void receive(const HostWeight& weight, const Consume& consume);

  // Gives up what was sent ahead.
  void stop();

 private:
  struct Queued {
    const HostWeight* weight;
    Transfer transfer;
    bool is_last;
  };
  struct Slot {
    std::unique_ptr<Event> filled, emptied;
  };

  void send_ahead();

  GpuDevice& device_;
  size_t buffer_bytes_;
  Buffer memory_;
  std::unique_ptr<CopyStream> copies_;  // After the memory, as it waits for its copies.
  std::unique_ptr<Port> port_;
  std::array<Slot, kStagingBuffers> ring_;

  std::unordered_map<const HostWeight*, const HostWeight*> next_;
  const HostWeight* previous_ = nullptr;
  const HostWeight* unqueued_ = nullptr;  // The first weight that is not in the queue.
  std::deque<Queued> queue_;              // The first sent_ - received_ are on their way.
  size_t sent_ = 0, received_ = 0;
};

}  // namespace tessera::gpu
