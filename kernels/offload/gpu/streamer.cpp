#include "kernels/offload/gpu/streamer.h"

#include <utility>

namespace tessera::gpu {

Streamer::Streamer(GpuDevice& device, size_t bytes)
    : device_(device),
      buffer_bytes_(round_up<size_t>(ceil_div<size_t>(bytes, kStagingBuffers), 256)),
      memory_(device.allocate(kStagingBuffers * buffer_bytes_)),
      copies_(device.open_copy_stream()),
      port_(device.open_port()) {
  for (Slot& slot : ring_)
    slot = {copies_->create_event(Timing::kOff), device.create_event(Timing::kOff)};
}

void Streamer::note_use(const HostWeight& weight) {
  if (const HostWeight* before = std::exchange(previous_, &weight)) next_[before] = &weight;
}

void Streamer::receive(const HostWeight& weight, const Consume& consume) {
  if (queue_.empty() || queue_.front().weight != &weight) {
    stop();
    device_.synchronize();
    unqueued_ = &weight;
    send_ahead();
  }
  for (bool done = false; !done;) {
    const size_t index = received_++ % ring_.size();
    port_->await(*ring_[index].filled);
    consume(queue_.front().transfer, staging() + index * buffer_bytes_);
    ring_[index].emptied->record();
    done = queue_.front().is_last;
    queue_.pop_front();
    send_ahead();
  }
}

void Streamer::stop() {
  if (sent_ > received_) port_->await(*ring_[(sent_ - 1) % ring_.size()].filled);
  received_ = sent_;
  queue_.clear();
}

void Streamer::send_ahead() {
  for (; sent_ - received_ < ring_.size(); ++sent_) {
    if (queue_.size() == sent_ - received_) {
      if (unqueued_ == nullptr) return;
      for (Transfer& transfer : unqueued_->transfers(buffer_bytes_))
        queue_.push_back({unqueued_, std::move(transfer), false});
      queue_.back().is_last = true;
      unqueued_ = next_[unqueued_];
    }
    const size_t index = sent_ % ring_.size();
    uint8_t* to = staging() + index * buffer_bytes_;
    copies_->await(*ring_[index].emptied);
    for (const std::span<const uint8_t> run : queue_[sent_ - received_].transfer)
      copies_->fetch(std::exchange(to, to + run.size()), run.data(), run.size());
    ring_[index].filled->record();
  }
}

}  // namespace tessera::gpu
