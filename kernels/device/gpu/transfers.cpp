#include "kernels/device/gpu/transfers.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "kernels/device/gpu/short_copy.h"

namespace tessera::gpu {

GpuEvent::GpuEvent(StreamHandle stream, Timing timing, std::atomic<int64_t>& waits)
    : stream_(stream), waits_(waits) {
  const unsigned flags = timing == Timing::kOn ? 0 : GPU_API(EventDisableTiming);
  check(GPU_API(EventCreateWithFlags)(&event_, flags), "creating an event");
}

GpuEvent::~GpuEvent() { static_cast<void>(GPU_API(EventDestroy)(event_)); }

void GpuEvent::record() { check(GPU_API(EventRecord)(event_, stream_), "recording an event"); }

bool GpuEvent::done() const {
  const Status status = GPU_API(EventQuery)(event_);
  if (status == GPU_API(ErrorNotReady)) return false;
  check(status, "running a step");
  return true;
}

void GpuEvent::wait() const {
  ++waits_;
  check(GPU_API(EventSynchronize)(event_), "running a step");
}

double GpuEvent::seconds_since(const Event& earlier) const {
  float milliseconds = 0;
  check(GPU_API(EventElapsedTime)(&milliseconds, static_cast<const GpuEvent&>(earlier).event_,
                                  event_),
        "reading a timer");
  return milliseconds / 1e3;
}

Buffer allocate_pinned(size_t bytes) {
  void* memory = nullptr;
#ifdef TESSERA_HIP
  check(hipHostMalloc(&memory, bytes, hipHostMallocCoherent), "allocating pinned memory");
  return {memory, [](void* pinned) { static_cast<void>(hipHostFree(pinned)); }};
#else
  check(cudaMallocHost(&memory, bytes), "allocating pinned memory");
  return {memory, [](void* pinned) { cudaFreeHost(pinned); }};
#endif
}

void fetch_pinned(Stream& stream, void* to, const void* from, size_t bytes) {
  if (try_short_copy(stream, to, from, bytes)) return;
  check(GPU_API(MemcpyAsync)(to, from, bytes, GPU_API(MemcpyHostToDevice), stream.handle),
        "copying to the device");
}

Uploader::Uploader(StreamHandle stream, std::atomic<int64_t>& waits) {
  for (Block& block : blocks_)
    block = {allocate_pinned(kBlockBytes), std::make_unique<GpuEvent>(stream, Timing::kOff, waits)};
}

void Uploader::upload(Stream& stream, void* to, const void* from, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const size_t piece = std::min(bytes - done, kBlockBytes);
    if (used_ + piece > kBlockBytes) {
      blocks_[current_].drained->record();
      current_ = (current_ + 1) % blocks_.size();
      if (const GpuEvent& drained = *blocks_[current_].drained; !drained.done()) drained.wait();
      used_ = 0;
    }
    uint8_t* staged = static_cast<uint8_t*>(blocks_[current_].memory.get()) + used_;
    std::memcpy(staged, static_cast<const uint8_t*>(from) + done, piece);
    fetch_pinned(stream, static_cast<uint8_t*>(to) + done, staged, piece);
    used_ += round_up<size_t>(piece, 256);
    done += piece;
  }
}

}  // namespace tessera::gpu
