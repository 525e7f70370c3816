#include "kernels/device/gpu/port.h"

#include "kernels/device/gpu/short_copy.h"

namespace tessera::gpu {
namespace {

class GpuPort final : public Port {
 public:
  GpuPort(GpuDevice& device, int index) : device_(device), index_(index) {}

  // A stream may wait for another card's event, though it may not record one. CPU events are always
  // done.
  void await(const Event& event) override {
    if (const auto* on_gpu = dynamic_cast<const GpuEvent*>(&event))
      check(GPU_API(StreamWaitEvent)(stream_handle(), on_gpu->handle(), 0), "ordering two devices");
  }

  void fetch(void* to, const void* from, size_t bytes) override {
    fetch_pinned(device_.stream(), to, from, bytes);
  }

  void deposit(void* to, const void* from, size_t bytes) override {
    device_.download_pinned(to, from, bytes);
  }

  bool connect(const Port& peer) override {
    const auto* other = dynamic_cast<const GpuPort*>(&peer);
    if (other == nullptr) return false;
    if (other->index_ == index_) return true;
    int possible = 0;
    check(GPU_API(DeviceCanAccessPeer)(&possible, index_, other->index_), "looking for a peer");
    if (possible == 0) return false;
    check(GPU_API(SetDevice)(index_), "selecting the device");
    const Status status = GPU_API(DeviceEnablePeerAccess)(other->index_, 0);
    static_cast<void>(GPU_API(GetLastError)());
    return status == GPU_API(Success) || status == GPU_API(ErrorPeerAccessAlreadyEnabled);
  }

  void push(const Port& peer, void* to, const void* from, size_t bytes) override {
    if (try_short_copy(device_.stream(), to, from, bytes)) return;
    const int target = static_cast<const GpuPort&>(peer).index_;
    check(GPU_API(MemcpyPeerAsync)(to, target, from, index_, bytes, stream_handle()),
          "copying to the other device");
  }

 private:
  StreamHandle stream_handle() const { return device_.stream().handle; }

  GpuDevice& device_;
  int index_;
};

}  // namespace

std::unique_ptr<Port> port_of(GpuDevice& device, int index) {
  return std::make_unique<GpuPort>(device, index);
}

}  // namespace tessera::gpu
