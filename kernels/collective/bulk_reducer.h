// The all-reduce of prefill, whose terms are megabytes. They cross as Activations, which are half
// their size on a GPU. The copy engines carry each chunk of rows through the host's memory while
// the next is computed.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "kernels/collective/rendezvous.h"
#include "kernels/device/copy_stream.h"
#include "kernels/device/port.h"

namespace tessera {

// One rank's part.
class BulkReducer {
 public:
  // For terms of up to so many rows and columns.
  BulkReducer(Device& device, int rank, int ranks, int rows, int cols);
  static size_t bytes(const Device& device, int ranks, int rows, int cols);  // On the device.

  // Gives this rank's term for `count` rows, from `first` on.
  using Term = std::function<Tensor(int first, int count)>;
  // out = or += the sum of the terms of `all`, in their order.
  void run(std::span<const BulkReducer* const> all, Rendezvous& rendezvous, const Term& term,
           Tensor out, Write write);

 private:
  static constexpr int kMaxChunks = 4;
  using Events = std::array<std::unique_ptr<Event>, kMaxChunks>;

  // Successive calls take turns with two of these: a rank can be only one call ahead of another.
  struct Outbox {
    Buffer memory;  // The host's.
    Events filled;
  };

  static size_t term_bytes(const Device& device, int rows, int cols);

  Device& device_;
  int rank_;
  size_t term_bytes_;
  Buffer terms_;  // Each rank's.
  std::array<Outbox, 2> outboxes_;
  std::unique_ptr<CopyStream> outward_,
      inward_;  // After the memory, as they wait for their copies.
  std::unique_ptr<Port> port_;
  Events computed_, arrived_;
  size_t calls_ = 0;
};

}  // namespace tessera
