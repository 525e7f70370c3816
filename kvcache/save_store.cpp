#include "kvcache/save_store.h"

#include <iterator>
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

std::optional<Save> SaveStore::make(SavePoint point, const Window& live) {
  std::optional<int> block;
  if (blocks_ > 0) {
    const size_t safe = point.spare ? blocks_ / 2 : 0;
    if (free_blocks_.empty() && order_.size() > safe) evict(order_.front().node);
    if (free_blocks_.empty()) return std::nullopt;
    block = free_blocks_.back();
    free_blocks_.pop_back();
  }
  return Save{point, windows_.share(live, point.position), block};
}

// Spare saves enter half-way, so that no number of them pushes out the newer half.
void SaveStore::store(NodeId node, Save save) {
  const bool spare = save.point.spare;
  if (entries_.contains(node)) {
    discard(save);
    if (!spare) evict_last(node);
    return;
  }
  const auto place = spare ? std::next(order_.begin(), std::ssize(order_) / 2) : order_.end();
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

void SaveStore::evict_last(NodeId node) { move_before(order_.end(), node); }
void SaveStore::evict_first(NodeId node) { move_before(order_.begin(), node); }

void SaveStore::move_before(Order::iterator place, NodeId node) {
  if (const auto entry = entries_.find(node); entry != entries_.end())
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
