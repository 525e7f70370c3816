// What a Link needs of each of its devices, beyond the Device interface.
#pragma once

#include <cstddef>

#include "kernels/device/device.h"

namespace tessera {

// Only the thread that uses the device uses its port.
class Port {
 public:
  virtual ~Port() = default;

  // Later work follows the event's last record(), on any device.
  virtual void await(const Event& event) = 0;
  // Like Device::upload() and download(), but straight from or to a GPU's allocate_host().
  virtual void fetch(void* to, const void* from, size_t bytes) = 0;
  virtual void deposit(void* to, const void* from, size_t bytes) = 0;

  // Whether push() works. If so, it does from now on.
  virtual bool connect(const Port& peer) = 0;
  virtual void push(const Port& peer, void* to, const void* from, size_t bytes) = 0;
};

}  // namespace tessera
