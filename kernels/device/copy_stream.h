// A second stream on a device, whose copies run beside its ops.
#pragma once

#include <cstddef>
#include <memory>

#include "kernels/device/device.h"

namespace tessera {

// One thread at a time uses it. Port::await() orders the device's ops after its events.
class CopyStream {
 public:
  virtual ~CopyStream() = default;

  virtual std::unique_ptr<Event> create_event(Timing timing) = 0;
  virtual void await(const Event& event) = 0;  // Later copies follow its last record().

  // From and to host memory. Unless that is pinned, as by Device::allocate_host(), the call waits.
  virtual void fetch(void* to, const void* from, size_t bytes) = 0;
  virtual void deposit(void* to, const void* from, size_t bytes) = 0;
};

}  // namespace tessera
