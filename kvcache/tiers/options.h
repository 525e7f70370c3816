// How large the tiers below the devices are, and what they report.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "kvcache/digest.h"

namespace tessera {

class BlockCopier;

// By default there are no tiers.
struct TierOptions {
  BlockCopier* copier = nullptr;
  size_t host_bytes = 0;
  std::string folder;  // Of the disk tier, if there is one. Its blocks pass through the host's.
  size_t disk_bytes = 0;
  Digest model{};  // Of all that decides a block's bits, besides its tokens.
};

struct TierStats {
  size_t host_bytes = 0;  // That hold blocks.
  size_t disk_bytes = 0;
  // Totals.
  int64_t saved_bytes = 0;   // From the devices to the host,
  int64_t loaded_bytes = 0;  // and back.
  int64_t written_bytes = 0;
  int64_t read_bytes = 0;
  int64_t disk_errors = 0;  // Files that could not be written, or were damaged or gone.
};

}  // namespace tessera
