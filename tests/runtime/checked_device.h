// One card hides the mistakes of two, because any pointer works on it and one stream is seldom far
// ahead. This device refuses whatever another has made, and can be slow, or fail.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/device/device.h"

namespace tessera::test {

// A test may change these while the device works.
struct Faults {
  std::atomic<bool> slow = false;  // Its copies and steps are late, on the host and in the stream.
  std::atomic<int> ops_to_fail = -1;          // The op that brings this to zero throws.
  std::atomic<int> allocations_to_fail = -1;  // The same for whatever takes memory.
  std::atomic<bool> lost = false;    // As after a kernel's fault: only synchronising reports it.
  std::atomic<bool> paused = false;  // Its next op waits.
  std::atomic<int> embeddings = 0;   // Counted by the device.
};

std::vector<std::unique_ptr<Device>> open_checked(const std::vector<std::string>& names,
                                                  std::span<Faults> faults);

// Each way in which this machine can split a model.
std::vector<std::vector<std::string>> device_pairs();

}  // namespace tessera::test
