// One card hides the mistakes of two, because any pointer works on it and one queue is seldom far
// ahead. This device refuses whatever another has made, and can be slow, or fail.
#pragma once

#include <atomic>
#include <memory>

#include "kernels/device.h"

namespace tessera::test {

// A test may change these while the device works.
struct Faults {
  std::atomic<bool> slow = false;  // Its copies and steps are late, on the host and in the queue.
  std::atomic<int> ops_to_fail = -1;  // The op that brings this to zero throws.
  std::atomic<bool> paused = false;   // Its next op waits.
  std::atomic<int> embeddings = 0;    // Counted by the device.
};

std::unique_ptr<Device> checked(std::unique_ptr<Device> device, Faults& faults);

}  // namespace tessera::test
