#include "kvcache/checkpoint_store.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace tessera {

CheckpointStore::CheckpointStore(const Retention& retention, int page_tokens)
    : blocks_(retention.checkpoint_slots),
      windows_(retention.window, retention.window_pages, page_tokens),
      free_blocks_(retention.checkpoint_slots) {
  std::iota(free_blocks_.rbegin(), free_blocks_.rend(), 0);
}

void CheckpointStore::make_room(int window_pages) {
  while (windows_.free_pages() < window_pages && !order_.empty()) evict(order_.front().node);
}

// The newest saves that are not spare are safe, in about seven eighths of the blocks.
CheckpointStore::Order::iterator CheckpointStore::first_unsafe() {
  const auto is_spare = [](const Entry& entry) { return entry.checkpoint.point.spare; };
  const size_t wanted = order_.size() - std::ranges::count_if(order_, is_spare);
  const size_t safe = blocks_ - (blocks_ + 4) / 8;
  return wanted > safe ? order_.begin() : std::ranges::find_if(order_, is_spare);
}

std::optional<Checkpoint> CheckpointStore::make(CheckpointRequest point, const Window& live) {
  std::optional<int> block;
  if (blocks_ > 0) {
    if (free_blocks_.empty()) {
      auto victim = first_unsafe();
      if (victim == order_.end() && !point.spare) victim = order_.begin();
      if (victim != order_.end()) evict(victim->node);
    }
    if (free_blocks_.empty()) return std::nullopt;
    block = free_blocks_.back();
    free_blocks_.pop_back();
  }
  return Checkpoint{point, windows_.share(live, point.position), block};
}

// Spare saves enter half-way, so that no number of them pushes out the newer half.
void CheckpointStore::store(NodeId node, Checkpoint checkpoint) {
  const CheckpointRequest point = checkpoint.point;
  if (Checkpoint* known = find(node)) {
    discard(checkpoint);
    known->point.branch |= point.branch;
    if (!point.spare) renew(node);
    return;
  }
  const auto place = point.spare ? half_way() : order_.end();
  entries_.emplace(node, order_.insert(place, {node, std::move(checkpoint)}));
}

void CheckpointStore::discard(Checkpoint& checkpoint) {
  windows_.release(checkpoint.window);
  if (const std::optional<int> block = std::exchange(checkpoint.block, {}))
    free_blocks_.push_back(*block);
}

const Checkpoint* CheckpointStore::find(NodeId node) const {
  const auto entry = entries_.find(node);
  return entry == entries_.end() ? nullptr : &entry->second->checkpoint;
}

Checkpoint* CheckpointStore::find(NodeId node) {
  const auto entry = entries_.find(node);
  return entry == entries_.end() ? nullptr : &entry->second->checkpoint;
}

void CheckpointStore::renew(NodeId node) { move_before(order_.end(), node, false); }
void CheckpointStore::demote(NodeId node) { move_before(half_way(), node, true); }
void CheckpointStore::evict_first(NodeId node) { move_before(order_.begin(), node, true); }

void CheckpointStore::move_before(Order::iterator place, NodeId node, bool spare) {
  const auto entry = entries_.find(node);
  if (entry == entries_.end()) return;
  entry->second->checkpoint.point.spare = spare;
  order_.splice(place, order_, entry->second);
}

void CheckpointStore::evict(NodeId node) {
  const auto entry = entries_.find(node);
  if (entry == entries_.end()) return;
  discard(entry->second->checkpoint);
  order_.erase(entry->second);
  entries_.erase(entry);
}

}  // namespace tessera
