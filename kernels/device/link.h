// Messages from one device's memory to another's, ordered with the work of both.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "kernels/device/device.h"
#include "kernels/device/port.h"

namespace tessera {

// Part of a message, in device memory.
struct Piece {
  void* data = nullptr;
  size_t bytes = 0;
};

// Whether the devices can write to each other's memory. Some machines report success for such
// copies and drop them, so a pattern is sent both ways. The devices must be idle.
bool are_peers(Device& first, Device& second);

// Each end is called by the thread that uses its device. That thread waits only until the other
// end's call has been enqueued, and its device then waits for an event.
class Link {
 public:
  struct Options {
    size_t bytes = 0;     // The most in a message.
    int messages = 1;     // The most that are sent and not yet received.
    bool staged = false;  // Go through the host's memory even between peers.
    // Optional: where every message is received, which saves a copy and an event. The caller must
    // then order the devices, so that none is sent while the last is in use.
    Buffer inbox;
  };

  Link(Device& from, Device& to, const Options& options);

  bool is_direct() const { return direct_; }

  void send(std::span<const Piece> pieces);
  void receive(std::span<const Piece> pieces);  // Of the same sizes as were sent.

  // From now on both ends throw, also from a call that is waiting. Any thread may do this.
  void close();

 private:
  struct Mailbox {
    Buffer memory;  // The receiver's if the link is direct, or else the host's.
    std::unique_ptr<Event> filled, emptied;
  };

  template <class Ready>
  Mailbox& await_turn(const uint64_t& count, std::span<const Piece> pieces, Ready ready);
  void advance(uint64_t& count);

  Device& to_;
  std::unique_ptr<Port> sender_, receiver_;
  bool direct_;
  size_t bytes_;
  bool paced_by_caller_;
  std::vector<Mailbox> mailboxes_;  // A ring.

  std::mutex mutex_;  // Guards the members below.
  std::condition_variable changed_;
  uint64_t sent_ = 0;
  uint64_t received_ = 0;
  bool closed_ = false;
};

}  // namespace tessera
