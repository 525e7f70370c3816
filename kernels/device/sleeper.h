// Frees a device's memory for another model, and later brings it back at the same addresses. Graphs
// and every pointer stay valid, so waking costs only the copy.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tessera {

// What sleep does to a buffer.
enum class Contents : uint8_t {
  kState,       // It is saved each time.
  kConstant,    // It is saved once.
  kDisposable,  // It is lost.
};

// Its device's methods and its own are for one thread at a time.
class Sleeper {
 public:
  virtual ~Sleeper() = default;

  virtual void set_contents(Contents contents) = 0;  // Of later allocations. At first, kState.

  virtual size_t host_bytes() const = 0;    // The further RAM that sleep() would take, and keep.
  virtual size_t device_bytes() const = 0;  // What wake() takes.
  virtual bool has_room_to_wake(size_t besides) const = 0;

  // The device must be idle from sleep() to wake(). If either throws, it can only be closed.
  virtual void sleep() = 0;
  virtual void wake() = 0;
};

}  // namespace tessera
