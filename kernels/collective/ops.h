// The collectives of tensor parallelism. Every rank runs the same op on its own device.
//
// Ranks exchange tiles of f32 words through mailboxes in pinned or peer memory. A word's lowest bit
// is a tag that shows it to be new, so no flag or fence follows it: an exchange costs one write and
// one read across the link. Each lane has two slots, used in turn, and the tag flips whenever a
// slot comes round. A rank can be only one tile ahead of another, so no word is overwritten unread.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/device/types.h"

namespace tessera {

inline constexpr int kMaxRanks = 8;

// What one rank knows of the others. It lies in that rank's memory.
struct Mailboxes {
  static constexpr int kLanes = 64;  // Tile t takes lane t % kLanes.
  static constexpr int kTileWords = 1024;
  static constexpr size_t kBytes = sizeof(uint32_t) * kLanes * 2 * kTileWords;  // At first, zeros.

  int rank = 0;
  int ranks = 0;
  uint32_t* to[kMaxRanks] = {};
  uint32_t* from[kMaxRanks] = {};
  // A rank that has polled a word so often in vain sets `failed`, which all ranks share. Once that
  // is set, no op waits any longer, and their results mean nothing.
  uint32_t patience = 0;
  uint32_t* failed = nullptr;
  bool shares_card = false;     // Another rank then needs the card while this one waits.
  uint32_t turns[kLanes] = {};  // The tiles that each lane has carried.

  static constexpr int slot(int lane, uint32_t turn) {
    return (2 * lane + static_cast<int>(turn % 2)) * kTileWords;
  }
  static constexpr uint32_t tag(uint32_t turn) { return ~(turn / 2) & 1; }
};

// out = or += the sum of every rank's `term`, in rank order, without their lowest bits.
struct AllReduceOp {
  static constexpr const char* kName = "all-reduce";
  Mailboxes* mailboxes = nullptr;
  Tensor term;
  Tensor out;
  Write write = Write::kStore;
};

// Rank r's `part` becomes the columns of `out` from cuts[r] up to cuts[r + 1], without its lowest
// bits.
struct AllGatherOp {
  static constexpr const char* kName = "all-gather";
  Mailboxes* mailboxes = nullptr;
  Tensor part;
  std::array<int, kMaxRanks + 1> cuts = {};  // After the last rank's, they stay at out.cols.
  Tensor out;

  constexpr int widest() const {
    int most = 0;
    for (int r = 0; r < kMaxRanks; ++r)
      most = cuts[r + 1] - cuts[r] > most ? cuts[r + 1] - cuts[r] : most;
    return most;
  }
};

// out = or += the sum, in order, of `count` Activations that lie `stride` bytes apart.
struct SumActivationsOp {
  static constexpr const char* kName = "sum activations";
  Activations first;
  size_t stride = 0;
  int count = 0;
  Tensor out;
  Write write = Write::kStore;
};

}  // namespace tessera
