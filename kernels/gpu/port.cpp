#include "kernels/port.h"

#include "kernels/gpu/transfers.h"

namespace tessera::gpu {
namespace {

class GpuPort final : public Port {
 public:
  GpuPort(int index, Stream stream) : index_(index), stream_(stream) {}

  // Unlike recording, waiting is allowed on another card's event. The CPU's are always done.
  void await(const Event& event) override {
    if (const auto* on_gpu = dynamic_cast<const GpuEvent*>(&event))
      check(GPU_API(StreamWaitEvent)(stream(), on_gpu->handle(), 0), "ordering two devices");
  }

  void fetch(void* to, const void* from, size_t bytes) override {
    check(GPU_API(MemcpyAsync)(to, from, bytes, GPU_API(MemcpyHostToDevice), stream()),
          "copying to the device");
  }

  bool connect(const Port& peer) override {
    const auto* other = dynamic_cast<const GpuPort*>(&peer);
    if (other == nullptr) return false;
    if (other->index_ == index_) return true;
    int possible = 0;
    check(GPU_API(DeviceCanAccessPeer)(&possible, index_, other->index_), "looking for a peer");
    if (possible == 0) return false;
    select();
    const Status status = GPU_API(DeviceEnablePeerAccess)(other->index_, 0);
    static_cast<void>(GPU_API(GetLastError)());
    return status == GPU_API(Success) || status == GPU_API(ErrorPeerAccessAlreadyEnabled);
  }

  void push(const Port& peer, void* to, const void* from, size_t bytes) override {
    const int target = static_cast<const GpuPort&>(peer).index_;
    check(GPU_API(MemcpyPeerAsync)(to, target, from, index_, bytes, stream()),
          "copying to the other device");
  }

 private:
  void select() const { check(GPU_API(SetDevice)(index_), "selecting the device"); }
  Stream stream() const {
    select();
    return stream_;
  }

  int index_;
  Stream stream_;
};

}  // namespace

// An event leads to the queue even through a Device that wraps another.
std::unique_ptr<Port> open_port(Device& device) {
  const std::unique_ptr<Event> event = device.create_event();
  const auto* own = dynamic_cast<const GpuEvent*>(event.get());
  return own != nullptr ? std::make_unique<GpuPort>(own->card(), own->stream()) : nullptr;
}

}  // namespace tessera::gpu
