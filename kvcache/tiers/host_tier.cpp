#include "kvcache/tiers/host_tier.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <exception>
#include <limits>

namespace tessera {
namespace {

constexpr int64_t kOutdated = std::numeric_limits<int64_t>::min();

}  // namespace

// Copies in flight still use the memory that is about to be freed.
HostTier::~HostTier() {
  try {
    copier_.wait(issued_);
  } catch (const std::exception& error) {
    spdlog::debug("while closing the prompt cache: {}", error.what());
  }
}

void HostTier::report(TierStats& stats) const {
  stats.host_bytes = pool_.used() * copier_.sizes().chunk;
  stats.saved_bytes = saved_bytes_;
  stats.loaded_bytes = loaded_bytes_;
}

bool HostTier::has(const BlockKey& key) const {
  const auto entry = entries_.find(key);
  return entry != entries_.end() && entry->second.filled && !entry->second.erased;
}

bool HostTier::save(const NamedBlock& block, Urgency urgency) {
  if (const auto known = entries_.find(block.key); known != entries_.end()) {
    known->second.lasting |= block.lasting;
    reorder(known, std::max(known->second.recency, block.recency));
    return true;
  }
  if (const Room room = add(block.key, block.recency, urgency); room != Room::kMade)
    return room == Room::kRefused;
  Entry& entry = entries_.at(block.key);
  entry.lasting = block.lasting;
  const auto [kind, index] = block.block;
  if (index >= std::ssize(last_save_[kind])) last_save_[kind].resize(index + 1);
  last_save_[kind][index] = entry.last_copy = issued_ + 1;
  saves_.push_back({block.block, entry.chunks});
  saved_bytes_ += static_cast<int64_t>(copier_.sizes().bytes[kind]);
  return true;
}

HostTier::Room HostTier::add(const BlockKey& key, Recency recency, Urgency urgency) {
  const size_t count = copier_.sizes().chunks(key.kind);
  if (count > pool_.capacity()) return Room::kRefused;
  while (pool_.used() + count > pool_.capacity()) {
    if (order_.empty() || recency < order_.begin()->first) return Room::kRefused;
    const auto victim = entries_.find(order_.begin()->second);
    if (urgency == Urgency::kAhead && !is_done(victim->second.last_copy)) return Room::kLater;
    order_.erase(order_.begin());
    remove(victim);
  }
  std::optional<Chunks> chunks = pool_.take(count, urgency == Urgency::kNow);
  if (!chunks) return Room::kLater;
  entries_.emplace(key, Entry{std::move(*chunks), recency});
  order_.emplace(recency, key);
  return Room::kMade;
}

// Devices copy independently of each other, so no chunk is reused before its last copy has ended.
void HostTier::remove(Position entry) {
  if (entry->second.last_copy > issued_) flush();
  copier_.wait(entry->second.last_copy);
  pool_.give_back(entry->second.chunks);
  entries_.erase(entry);
}

void HostTier::load(std::span<const NamedBlock> blocks) {
  flush();
  std::vector<BlockCopy> copies;
  for (const NamedBlock& block : blocks) {
    const auto entry = entries_.find(block.key);
    // A page stays on the devices, and is saved again in its turn. A checkpoint does not.
    reorder(entry, block.key.kind == BlockKind::kPage ? Recency{kOutdated, block.recency.depth}
                                                      : block.recency);
    entry->second.last_copy = issued_ + 1;
    copies.push_back({block.block, entry->second.chunks});
    loaded_bytes_ += static_cast<int64_t>(copier_.sizes().bytes[block.key.kind]);
  }
  copier_.copy(CopyDirection::kToDevice, std::move(copies));
  needed_ = ++issued_;
  flush();
}

void HostTier::overwrite(Block block) {
  if (block.index < std::ssize(last_save_[block.kind]))
    needed_ = std::max(needed_, last_save_[block.kind][block.index]);
}

void HostTier::flush() {
  if (!saves_.empty()) {
    copier_.copy(CopyDirection::kToHost, std::exchange(saves_, {}));
    ++issued_;
  }
  if (needed_ > ordered_) copier_.order_steps_after(ordered_ = needed_);
}

void HostTier::finish() {
  flush();
  copier_.wait(issued_);
}

const HostTier::Entry* HostTier::reserve(const BlockKey& key, Recency recency) {
  if (entries_.contains(key) || add(key, recency, Urgency::kNow) != Room::kMade) return nullptr;
  hold(key);
  Entry& entry = entries_.at(key);
  entry.filled = false;
  return &entry;
}

void HostTier::hold(const BlockKey& key) {
  Entry& entry = entries_.at(key);
  if (entry.holders++ == 0) order_.erase({entry.recency, key});
}

void HostTier::drop(const BlockKey& key) {
  const auto entry = entries_.find(key);
  if (--entry->second.holders > 0) return;
  if (entry->second.erased)
    remove(entry);
  else
    order_.emplace(entry->second.recency, key);
}

void HostTier::outdate(const BlockKey& key) {
  const auto entry = entries_.find(key);
  if (entry != entries_.end() && !entry->second.lasting)
    reorder(entry, {kOutdated, entry->second.recency.depth});
}

void HostTier::erase(const BlockKey& key) {
  if (!entries_.contains(key)) return;
  hold(key);
  entries_.at(key).erased = true;
  drop(key);
}

void HostTier::reorder(Position entry, Recency recency) {
  const Recency before = std::exchange(entry->second.recency, recency);
  if (order_.erase({before, entry->first}) > 0) order_.emplace(recency, entry->first);
}

}  // namespace tessera
