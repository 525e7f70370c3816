// Device code for the tests of the MmaTraits and of the self-test.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/device/gpu/kernel_set.h"

namespace tessera::test {

// Each operation of an MmaTraits by itself, on operands that start within a larger tile.
struct Probe {
  static constexpr int kRows = 32, kRowBytes = 128;
  static constexpr int kFirstRow = 16, kFirstChunk = 6;

  enum Input : uint8_t { kLeftHalves, kRightHalves, kLeftBytes, kRightBytes, kInputs };
  enum Result : uint8_t {
    kHalves,      // left . right
    kTransposed,  // left . right's columns
    kChained,     // kHalves, as left, . right's columns
    kBytes,
    kFirstChunkBytes,
    kSecondChunkBytes,
    kRowTotals,  // Of kHalves.
    kResults,
  };
  static constexpr int kAddend = 3;  // What the sums of all but kChained and kRowTotals start from.

  alignas(16) uint8_t inputs[kInputs][kRows][kRowBytes];
  float results[kResults][16][16];
};

struct TestedMma {
  std::string set;
  void (*probe)(gpu::Stream& stream, Probe* on_device);
  // Attention on the same MmaTraits, but with two rows of `right` in each other's lanes.
  gpu::KernelSet::Attend wrong_prefill, wrong_splits;
};

// The MmaTraits of this build, whether or not the card can run them.
std::vector<TestedMma> tested_mmas();

}  // namespace tessera::test
