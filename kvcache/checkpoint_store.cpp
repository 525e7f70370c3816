#include "kvcache/checkpoint_store.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace tessera {

CheckpointStore::CheckpointStore(const Retention& retention, int page_tokens)
    : state_slots_(retention.checkpoint_slots),
      windows_(retention.window, retention.window_pages, page_tokens),
      free_state_slots_(retention.checkpoint_slots) {
  std::iota(free_state_slots_.rbegin(), free_state_slots_.rend(), 0);
}

void CheckpointStore::reclaim_window_pages(int window_pages) {
  while (windows_.free_pages() < window_pages && !order_.empty()) evict(order_.front().node);
}

// The first checkpoint that a spare one may evict. The newest that are not spare are protected, in
// about seven eighths of the state slots.
CheckpointStore::Order::iterator CheckpointStore::first_unprotected() {
  const auto is_spare = [](const Entry& entry) { return entry.checkpoint.point.spare; };
  const size_t wanted = order_.size() - std::ranges::count_if(order_, is_spare);
  const size_t most_protected = state_slots_ - (state_slots_ + 4) / 8;
  return wanted > most_protected ? order_.begin() : std::ranges::find_if(order_, is_spare);
}

std::optional<Checkpoint> CheckpointStore::make(CheckpointRequest point, const Window& live) {
  std::optional<int> state_slot;
  if (state_slots_ > 0) {
    if (free_state_slots_.empty()) {
      auto victim = first_unprotected();
      if (victim == order_.end() && !point.spare) victim = order_.begin();
      if (victim != order_.end()) evict(victim->node);
    }
    if (free_state_slots_.empty()) return std::nullopt;
    state_slot = free_state_slots_.back();
    free_state_slots_.pop_back();
  }
  return Checkpoint{point, windows_.share(live, point.position), state_slot};
}

// Spare checkpoints enter half-way down the eviction order, so that no number of them pushes out
// the newer half.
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
  if (const std::optional<int> state_slot = std::exchange(checkpoint.state_slot, {}))
    free_state_slots_.push_back(*state_slot);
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
