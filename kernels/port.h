// What a Link needs of each of its devices, beyond the Device interface.
#pragma once

#include <cstddef>
#include <memory>

#include "kernels/device.h"

namespace tessera {

// Only the thread that uses the device uses its port.
class Port {
 public:
  virtual ~Port() = default;

  // Later work follows the event's last record(), on any device.
  virtual void await(const Event& event) = 0;
  // Device::upload() without its copy: `from` is from a GPU's allocate_host(), and must last.
  virtual void fetch(void* to, const void* from, size_t bytes) = 0;

  // Whether push() works. If so, it does from now on.
  virtual bool connect(const Port& peer) = 0;
  virtual void push(const Port& peer, void* to, const void* from, size_t bytes) = 0;
};

std::unique_ptr<Port> open_port(Device& device);

// A Device that wraps another and its events is also this, and wraps the port too.
class PortOwner {
 public:
  virtual ~PortOwner() = default;

  virtual std::unique_ptr<Port> make_port() = 0;
};

namespace gpu {
std::unique_ptr<Port> open_port(Device& device);  // Null unless it is a GPU.
}

}  // namespace tessera
