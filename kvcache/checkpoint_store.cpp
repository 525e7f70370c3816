#include "kvcache/checkpoint_store.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace tessera {

SaveStore::SaveStore(const Retention& retention, int page_tokens)
    : blocks_(retention.saved_states),
      windows_(retention.window, retention.window_pages, page_tokens),
      free_blocks_(retention.saved_states) {
  std::iota(free_blocks_.rbegin(), free_blocks_.rend(), 0);
}

void SaveStore::make_room(int window_pages) {
  while (windows_.free_pages() < window_pages && !order_.empty()) evict(order_.front().node);
}

// The newest saves that are not spare are safe, in about seven eighths of the blocks.
SaveStore::Order::iterator SaveStore::first_unsafe() {
  const auto is_spare = [](const Entry& entry) { return entry.save.point.spare; };
  const size_t wanted = order_.size() - std::ranges::count_if(order_, is_spare);
  const size_t safe = blocks_ - (blocks_ + 4) / 8;
  return wanted > safe ? order_.begin() : std::ranges::find_if(order_, is_spare);
}

std::optional<Save> SaveStore::make(SavePoint point, const Window& live) {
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
  return Save{point, windows_.share(live, point.position), block};
}

// Spare saves enter half-way, so that no number of them pushes out the newer half.
void SaveStore::store(NodeId node, Save save) {
  const SavePoint point = save.point;
  if (Save* known = find(node)) {
    discard(save);
    known->point.branch |= point.branch;
    if (!point.spare) renew(node);
    return;
  }
  const auto place = point.spare ? half_way() : order_.end();
  entries_.emplace(node, order_.insert(place, {node, std::move(save)}));
}

void SaveStore::discard(Save& save) {
  windows_.release(save.window);
  if (const std::optional<int> block = std::exchange(save.block, {}))
    free_blocks_.push_back(*block);
}

const Save* SaveStore::find(NodeId node) const {
  const auto entry = entries_.find(node);
  return entry == entries_.end() ? nullptr : &entry->second->save;
}

Save* SaveStore::find(NodeId node) {
  const auto entry = entries_.find(node);
  return entry == entries_.end() ? nullptr : &entry->second->save;
}

void SaveStore::renew(NodeId node) { move_before(order_.end(), node, false); }
void SaveStore::demote(NodeId node) { move_before(half_way(), node, true); }
void SaveStore::evict_first(NodeId node) { move_before(order_.begin(), node, true); }

void SaveStore::move_before(Order::iterator place, NodeId node, bool spare) {
  const auto entry = entries_.find(node);
  if (entry == entries_.end()) return;
  entry->second->save.point.spare = spare;
  order_.splice(place, order_, entry->second);
}

void SaveStore::evict(NodeId node) {
  const auto entry = entries_.find(node);
  if (entry == entries_.end()) return;
  discard(entry->second->save);
  order_.erase(entry->second);
  entries_.erase(entry);
}

}  // namespace tessera
