// The numbers of rows for which a decode pass has a graph. A pass between two is padded.
#pragma once

#include <algorithm>
#include <vector>

namespace tessera {

// If a CPU has part of the model, larger buckets have no graph: capturing it would take long.
inline constexpr int kMaxOffloadedBucket = 32;

// The smallest bucket that holds `rows`. The largest is `slots`.
constexpr int decode_bucket(int rows, int slots) {
  const int multiple = rows <= 8 ? 1 : rows <= 64 ? 8 : 16;
  return std::min((rows + multiple - 1) / multiple * multiple, slots);
}

inline std::vector<int> decode_buckets(int slots) {
  std::vector<int> buckets;
  for (int rows = 0; rows < slots;) buckets.push_back(rows = decode_bucket(rows + 1, slots));
  return buckets;
}

inline bool needs_padding(int slots) { return std::ssize(decode_buckets(slots)) < slots; }

}  // namespace tessera
