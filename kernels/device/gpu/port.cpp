#include "kernels/device/gpu/port.h"

#include <cstdint>
#include <cstring>

#include "kernels/device/gpu/short_copy.h"

namespace tessera::gpu {
namespace {

// A stream may wait for another card's event, though it may not record one. CPU events are always
// done.
void order_after(StreamHandle stream, const Event& event) {
  if (const auto* on_gpu = dynamic_cast<const GpuEvent*>(&event))
    check(GPU_API(StreamWaitEvent)(stream, on_gpu->handle(), 0), "ordering two streams");
}

class GpuPort final : public Port {
 public:
  GpuPort(GpuDevice& device, int index) : device_(device), index_(index) {}

  void await(const Event& event) override { order_after(stream_handle(), event); }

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

class GpuCopyStream final : public CopyStream {
 public:
  explicit GpuCopyStream(int index) : index_(index), handle_(create_stream()) {}
  GpuCopyStream(const GpuCopyStream&) = delete;
  GpuCopyStream& operator=(const GpuCopyStream&) = delete;
  ~GpuCopyStream() override { static_cast<void>(GPU_API(StreamSynchronize)(handle_.get())); }

  std::unique_ptr<Event> create_event(Timing timing) override {
    return std::make_unique<GpuEvent>(stream(), timing, waits_);
  }
  void await(const Event& event) override { order_after(stream(), event); }
  void fetch(void* to, const void* from, size_t bytes) override {
    check(GPU_API(MemcpyAsync)(to, from, bytes, GPU_API(MemcpyHostToDevice), stream()),
          "copying to the device");
  }
  void deposit(void* to, const void* from, size_t bytes) override {
    check(GPU_API(MemcpyAsync)(to, from, bytes, GPU_API(MemcpyDeviceToHost), stream()),
          "copying from the device");
  }

  void fetch_rows(std::byte* to, const std::byte* from, Rows rows) override {
    if (!is_one_copy(rows)) return CopyStream::fetch_rows(to, from, rows);
    check(GPU_API(Memcpy2DAsync)(to, rows.pitch, from, rows.bytes, rows.bytes, rows.count,
                                 GPU_API(MemcpyHostToDevice), stream()),
          "copying to the device");
  }
  void deposit_rows(std::byte* to, const std::byte* from, Rows rows) override {
    if (!is_one_copy(rows)) return CopyStream::deposit_rows(to, from, rows);
    check(GPU_API(Memcpy2DAsync)(to, rows.bytes, from, rows.pitch, rows.bytes, rows.count,
                                 GPU_API(MemcpyDeviceToHost), stream()),
          "copying from the device");
  }

  Buffer pin(const Buffer& memory, size_t bytes) const override {
    // The driver would fault the pages in itself, while it holds up other threads' launches.
    std::memset(memory.get(), 0, bytes);
    check(GPU_API(SetDevice)(index_), "selecting the device");
    if (GPU_API(HostRegister)(memory.get(), bytes, GPU_API(HostRegisterPortable)) !=
        GPU_API(Success)) {
      static_cast<void>(GPU_API(GetLastError)());
      return nullptr;
    }
    return {memory.get(),
            [memory](void* pinned) { static_cast<void>(GPU_API(HostUnregister)(pinned)); }};
  }

 private:
  static bool is_one_copy(Rows rows) { return rows.count > 1 && rows.pitch <= INT32_MAX; }

  StreamHandle stream() const {
    check(GPU_API(SetDevice)(index_), "selecting the device");
    return handle_.get();
  }

  int index_;
  Owned<StreamHandle> handle_;
  std::atomic<int64_t> waits_ = 0;
};

}  // namespace

std::unique_ptr<CopyStream> copy_stream_on(int index) {
  return std::make_unique<GpuCopyStream>(index);
}

std::unique_ptr<Port> port_of(GpuDevice& device, int index) {
  return std::make_unique<GpuPort>(device, index);
}

}  // namespace tessera::gpu
