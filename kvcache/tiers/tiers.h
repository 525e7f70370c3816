// The tiers below the devices, host memory and then a disk, as one store of blocks. They know
// nothing of tokens or of the prefix tree.
#pragma once

#include <deque>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/tiers/disk_tier.h"
#include "kvcache/tiers/host_tier.h"

namespace tessera {

// How far a lookup goes. What is only on the disk must be prefetched before it can be loaded.
enum class Reach : uint8_t { kHost, kDisk };

class Tiers {
 public:
  explicit Tiers(const TierOptions& options);

  HostTier& host() { return host_; }
  bool has_disk() const { return disk_ != nullptr; }
  size_t host_pages() const;  // How many pages the host's memory could hold.
  TierStats stats() const;

  bool has(const BlockKey& key, Reach reach) const;
  // The pages that have the digest of `first`, and from its count of decoded tokens up to `most`.
  std::vector<NodeKey> find_pages(const NodeKey& first, int most, Reach reach) const;

  void load(std::span<const NamedBlock> blocks);  // As HostTier's.
  void erase(const BlockKey& key);

  // Writes blocks to the disk in the background. Each is of no use without those before it.
  void persist(std::span<const NamedBlock> blocks);
  // Starts to read those that the host lacks, if that would take less than `seconds`.
  void prefetch(std::span<const NamedBlock> blocks, double seconds);
  bool is_arriving(const BlockKey& key) const;

  bool busy() const { return has_disk() && (disk_->busy() || !unwritten_.empty()); }
  // Moves the disk's work along. True if a read has ended.
  bool poll();

 private:
  BlockSizes sizes_;
  HostTier host_;
  std::deque<std::pair<BlockKey, DiskTier::Time>> unwritten_;  // On their way to the host.
  size_t write_backlog_ = 0;                                   // In chunks.
  std::unique_ptr<DiskTier> disk_;  // Last, as its threads use the host tier's memory.
};

}  // namespace tessera
