#pragma once

#include <cstdint>

namespace tessera {

// Of the distinct experts that each pass has used, unless it streamed them all.
struct ExpertCacheCounts {
  uint64_t hits = 0;
  uint64_t misses = 0;
};

}  // namespace tessera
