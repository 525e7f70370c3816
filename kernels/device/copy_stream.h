// A second stream on a device, whose copies run beside its ops.
#pragma once

#include <cstddef>
#include <memory>

#include "kernels/device/device.h"

namespace tessera {

// One thread at a time uses it. Port::await() orders the device's ops after its events.
class CopyStream {
 public:
  // Rows that are `pitch` bytes apart on the device, and adjacent in host memory.
  struct Rows {
    size_t count = 0;
    size_t bytes = 0;
    size_t pitch = 0;
  };

  virtual ~CopyStream() = default;

  virtual std::unique_ptr<Event> create_event(Timing timing) = 0;
  virtual void await(const Event& event) = 0;  // Later copies follow its last record().

  // From and to host memory. Unless that is pinned, as by Device::allocate_host(), the call waits.
  virtual void fetch(void* to, const void* from, size_t bytes) = 0;
  virtual void deposit(void* to, const void* from, size_t bytes) = 0;

  virtual void fetch_rows(std::byte* to, const std::byte* from, Rows rows) {
    for (size_t i = 0; i < rows.count; ++i)
      fetch(to + i * rows.pitch, from + i * rows.bytes, rows.bytes);
  }
  virtual void deposit_rows(std::byte* to, const std::byte* from, Rows rows) {
    for (size_t i = 0; i < rows.count; ++i)
      deposit(to + i * rows.bytes, from + i * rows.pitch, rows.bytes);
  }

  // Pins fresh host memory for every GPU, while the result lives. Null if that is needless or
  // refused. Any thread may call it.
  virtual Buffer pin(const Buffer& /*memory*/, size_t /*bytes*/) const { return nullptr; }
};

}  // namespace tessera
