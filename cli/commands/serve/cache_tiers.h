// From the flags of the prompt cache to its tiers.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kvcache/tiers/options.h"

namespace tessera::cli {

struct CacheFlags {
  static constexpr int kNoLimit = -1;

  std::optional<int> ram_mib;  // --cache-ram
  std::string folder;          // --cache-dir
  int disk_mib = 32 << 10;     // --cache-disk
};

// Throws for what can be refused before the model loads.
void check_cache_flags(const CacheFlags& flags);

// Once the model has taken its memory. Adds a line about the tiers to `description`.
TierOptions settle_tiers(const CacheFlags& flags, BlockCopier& copier, const Digest& model,
                         std::vector<std::string>& description);

}  // namespace tessera::cli
