#include "kvcache/tiers/tiers.h"

#include <algorithm>

namespace tessera {

Tiers::Tiers(const TierOptions& options)
    : sizes_(options.copier->sizes()), host_(*options.copier, options.host_bytes) {
  if (!options.folder.empty())
    disk_ = std::make_unique<DiskTier>(options.folder, options.disk_bytes, sizes_);
}

size_t Tiers::host_pages() const {
  return host_.capacity() / std::max<size_t>(sizes_.chunks(BlockKind::kPage), 1);
}

TierStats Tiers::stats() const {
  TierStats stats;
  host_.report(stats);
  if (disk_) disk_->report(stats);
  return stats;
}

bool Tiers::has(const BlockKey& key, Reach reach) const {
  return host_.has(key) || (reach == Reach::kDisk && disk_ && disk_->entries().contains(key));
}

std::vector<NodeKey> Tiers::find_pages(const NodeKey& first, int most, Reach reach) const {
  std::vector<NodeKey> found;
  const BlockKey last{BlockKind::kPage, {first.digest, most}};
  const auto search = [&](const auto& entries) {
    for (auto entry = entries.lower_bound({BlockKind::kPage, first});
         entry != entries.end() && entry->first <= last; ++entry)
      if (has(entry->first, reach) && std::ranges::count(found, entry->first.node) == 0)
        found.push_back(entry->first.node);
  };
  search(host_.entries());
  if (reach == Reach::kDisk && disk_) search(disk_->entries());
  return found;
}

void Tiers::load(std::span<const NamedBlock> blocks) {
  host_.load(blocks);
  if (!disk_) return;
  // Pages are touched when their sequence ends.
  for (const NamedBlock& block : blocks)
    if (block.key.kind != BlockKind::kPage) disk_->touch(block.key, DiskTier::Time::clock::now());
}

void Tiers::erase(const BlockKey& key) {
  host_.erase(key);
  if (disk_) disk_->erase(key);
}

void Tiers::persist(std::span<const NamedBlock> blocks) {
  // A disk that cannot keep up must not take the whole host tier.
  bool writes = write_backlog_ <= host_.capacity() / 2;
  for (auto used = DiskTier::Time::clock::now(); const NamedBlock& block : blocks) {
    used -= DiskTier::Time::duration(1);
    if (disk_->entries().contains(block.key)) {
      disk_->touch(block.key, used);
      continue;
    }
    writes = writes && host_.save(block, Urgency::kNow) && host_.has(block.key);
    if (!writes) continue;
    host_.hold(block.key);
    unwritten_.emplace_back(block.key, used);
    write_backlog_ += sizes_.chunks(block.key.kind);
  }
  host_.flush();
}

void Tiers::prefetch(std::span<const NamedBlock> blocks, double seconds) {
  std::vector<BlockKey> present;
  size_t chunks = 0;
  size_t missing_bytes = 0;
  for (const NamedBlock& block : blocks) {
    chunks += sizes_.chunks(block.key.kind);
    if (host_.entries().contains(block.key))
      present.push_back(block.key);
    else
      missing_bytes += sizes_.bytes[block.key.kind];
  }
  // A hit that ends in a checkpoint is of no use in part.
  const bool fits = blocks.back().key.kind == BlockKind::kPage || chunks <= host_.capacity();
  if (!fits || !disk_->can_read_within(missing_bytes, seconds)) return;
  for (const BlockKey& key : present) host_.hold(key);
  for (const NamedBlock& block : blocks) {
    if (host_.entries().contains(block.key)) continue;
    const HostTier::Entry* entry = host_.reserve(block.key, block.recency);
    if (entry == nullptr) break;
    disk_->read(block.key, entry->chunks);
  }
  for (const BlockKey& key : present) host_.drop(key);
}

bool Tiers::is_arriving(const BlockKey& key) const {
  const auto entry = host_.entries().find(key);
  return entry != host_.entries().end() && !entry->second.filled;
}

bool Tiers::poll() {
  if (!busy()) return false;
  const auto end_write = [&](const BlockKey& key) {
    write_backlog_ -= sizes_.chunks(key.kind);
    host_.drop(key);
  };
  for (; !unwritten_.empty() && host_.is_saved(unwritten_.front().first); unwritten_.pop_front()) {
    const auto& [key, used] = unwritten_.front();
    if (!host_.has(key) || !disk_->write(key, host_.entries().at(key).chunks, used)) end_write(key);
  }
  bool arrived = false;
  for (const DiskTier::Transfer& transfer : disk_->collect()) {
    if (!transfer.is_read) {
      end_write(transfer.key);
      continue;
    }
    arrived = true;
    host_.fill(transfer.key);
    if (transfer.error) host_.erase(transfer.key);
    host_.drop(transfer.key);
  }
  return arrived;
}

}  // namespace tessera
