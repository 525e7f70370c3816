// A read-only memory mapping that survives the loss of its file's pages.
#pragma once

#include <atomic>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <span>

namespace tessera {

// Reading a page that was truncated away, or that the disk cannot deliver, raises SIGBUS. Here the
// whole mapping turns to zeros instead, and faulted() tells the reader to discard what it has read.
class Mapping {
 public:
  Mapping(int descriptor, size_t size);  // Throws std::system_error.
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::span<const uint8_t> bytes() const { return {static_cast<const uint8_t*>(address_), size_}; }
  bool faulted() const { return faulted_; }

 private:
  static void on_bus_error(int number, siginfo_t* info, void* context);
  bool replace_with_zeros();

  void* address_;
  size_t size_;
  std::atomic<bool> faulted_ = false;
};

}  // namespace tessera
