#include "cli/commands/serve/cache_tiers.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <stdexcept>

#include "kvcache/tiers/block_copier.h"
#include "kvcache/tiers/disk_tier.h"
#include "weights/file.h"

namespace tessera::cli {
namespace {

constexpr size_t kDefaultRamBytes = size_t{8} << 30;

size_t host_tier_bytes(std::optional<int> asked_mib, size_t spare) {
  if (!asked_mib) return std::min(kDefaultRamBytes, spare / 2);
  const size_t most = spare - spare / 8;
  if (*asked_mib == CacheFlags::kNoLimit) return most;
  const size_t asked = static_cast<size_t>(*asked_mib) << 20;
  if (asked > most)
    spdlog::warn("--cache-ram {} is lowered: {} of RAM is free", *asked_mib, format_bytes(spare));
  return std::min(asked, most);
}

}  // namespace

void check_cache_flags(const CacheFlags& flags) {
  if (flags.folder.empty()) return;
  if (flags.ram_mib == 0)
    throw std::runtime_error("--cache-dir is written and read through RAM: remove --cache-ram 0");
  prepare_cache_folder(flags.folder);
}

TierOptions settle_tiers(const CacheFlags& flags, BlockCopier& copier, const Digest& model,
                         std::vector<std::string>& description) {
  const size_t host_bytes = host_tier_bytes(flags.ram_mib, copier.spare_memory());
  if (host_bytes < copier.sizes().chunk) {
    if (!flags.folder.empty()) spdlog::warn("--cache-dir is unused: it needs more --cache-ram");
    return {};
  }
  const size_t disk_bytes = static_cast<size_t>(flags.disk_mib) << 20;
  description.push_back(fmt::format("prompt cache: up to {} in RAM", format_bytes(host_bytes)));
  if (!flags.folder.empty())
    description.back() += fmt::format(" and {} in {}", format_bytes(disk_bytes), flags.folder);
  return {&copier, host_bytes, flags.folder, disk_bytes, model};
}

}  // namespace tessera::cli
