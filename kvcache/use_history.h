// When pages were last used, remembered beyond their eviction.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <vector>

#include "kvcache/block.h"

namespace tessera {

// A hash table of a fixed size, in which a new entry replaces the one in its place.
class UseHistory {
 public:
  explicit UseHistory(size_t size) : uses_(size) {}

  // Returns the time of the use before.
  std::optional<int64_t> record(const NodeKey& key, int64_t time) {
    uint64_t hash = 0;
    std::memcpy(&hash, key.digest.data(), sizeof hash);
    Use& use = uses_[hash % uses_.size()];
    const std::optional<int64_t> before = use.hash == hash ? std::optional(use.time) : std::nullopt;
    use = {hash, time};
    return before;
  }

 private:
  struct Use {
    uint64_t hash = 0;
    int64_t time = 0;
  };

  std::vector<Use> uses_;
};

}  // namespace tessera
