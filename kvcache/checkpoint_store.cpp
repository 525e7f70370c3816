#include "kvcache/checkpoint_store.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <span>

namespace tessera {
namespace {

// A checkpoint outranks a new one that spares nothing until the server has computed this many times
// the tokens that it spares.
constexpr int64_t kPatience = 8;
constexpr int64_t kOutdated = std::numeric_limits<int64_t>::min();

}  // namespace

CheckpointStore::CheckpointStore(const Retention& retention, int page_tokens, Visitor on_evict)
    : retention_(retention),
      on_evict_(std::move(on_evict)),
      windows_(retention.window, retention.window_pages, page_tokens),
      free_state_slots_(retention.checkpoint_slots) {
  std::iota(free_state_slots_.rbegin(), free_state_slots_.rend(), 0);
}

CheckpointStore::Priority CheckpointStore::priority_of(NodeId node, const Checkpoint& checkpoint) {
  const bool counts = checkpoint.likely || !checkpoint.point.spare;
  return {checkpoint.used + (counts ? kPatience * checkpoint.worth : 0), node};
}

void CheckpointStore::reclaim_window_pages(int window_pages) {
  while (windows_.free_pages() < window_pages && !order_.empty())
    for (const NodeId node : window_victims()) evict(node);
}

// Windows overlap, so a page is freed only once all its holders have gone. These are the holders of
// the page whose most valuable holder is worth least.
std::vector<NodeId> CheckpointStore::window_victims() const {
  std::map<PageId, std::vector<NodeId>> holders;
  for (const auto& [priority, checkpoint] : order_) {
    const Window& window = checkpoint->window;
    for (const PageId page : std::span(window.pages).subspan(window.first)) {
      std::vector<NodeId>& known = holders[page];
      known.push_back(priority.second);
      if (std::ssize(known) == windows_.holders(page)) return known;
    }
  }
  return {order_.begin()->first.second};
}

// Checkpoints that are not spare are protected from those that are, in about seven eighths of the
// state slots.
std::optional<NodeId> CheckpointStore::state_victim(bool for_spare) const {
  if (order_.empty()) return std::nullopt;
  const auto is_spare = [](const auto& entry) { return entry.second->point.spare; };
  const int slots = retention_.checkpoint_slots;
  const bool overfull =
      std::ssize(order_) - std::ranges::count_if(order_, is_spare) > slots - (slots + 4) / 8;
  auto victim = order_.begin();
  if (!overfull)
    victim = std::ranges::find_if(order_, is_spare);
  else if (for_spare && victim->second->used != kOutdated)
    victim = std::ranges::find_if_not(order_, is_spare);
  if (victim != order_.end()) return victim->first.second;
  return for_spare ? std::nullopt : std::optional(order_.begin()->first.second);
}

std::optional<Checkpoint> CheckpointStore::make(CheckpointRequest point, const Window& live) {
  std::optional<int> state_slot;
  if (retention_.checkpoint_slots > 0) {
    if (free_state_slots_.empty()) {
      const std::optional<NodeId> victim = state_victim(point.spare);
      if (!victim) return std::nullopt;
      evict(*victim);
    }
    state_slot = free_state_slots_.back();
    free_state_slots_.pop_back();
  }
  return Checkpoint{point, windows_.share(live, point.position), state_slot};
}

void CheckpointStore::store(NodeId node, Checkpoint checkpoint) {
  if (find(node) != nullptr) {
    discard(checkpoint);
    update(node, [&](Checkpoint& known) { known.point.branch |= checkpoint.point.branch; });
    if (!checkpoint.point.spare) renew(node, checkpoint.used);
    return;
  }
  const Checkpoint& stored = checkpoints_.emplace(node, std::move(checkpoint)).first->second;
  order_.emplace(priority_of(node, stored), &stored);
}

void CheckpointStore::discard(Checkpoint& checkpoint) {
  windows_.release(checkpoint.window);
  if (const std::optional<int> state_slot = std::exchange(checkpoint.state_slot, {}))
    free_state_slots_.push_back(*state_slot);
}

const Checkpoint* CheckpointStore::find(NodeId node) const {
  const auto entry = checkpoints_.find(node);
  return entry == checkpoints_.end() ? nullptr : &entry->second;
}

// Once less than a quarter of either pool is free: the first quarter of the order, and all that are
// spare.
std::vector<NodeId> CheckpointStore::endangered() const {
  constexpr int kPart = 4;
  constexpr size_t kFewest = 4;
  std::vector<NodeId> nodes;
  if (kPart * free_state_slots() >= retention_.checkpoint_slots &&
      kPart * free_window_pages() >= retention_.window_pages)
    return nodes;
  const size_t first = std::max(order_.size() / kPart, kFewest);
  for (size_t place = 0; const auto& [priority, checkpoint] : order_) {
    if (place < first || checkpoint->point.spare) nodes.push_back(priority.second);
    place += checkpoint->point.spare ? 0 : 1;
  }
  return nodes;
}

void CheckpointStore::update(NodeId node, const std::function<void(Checkpoint&)>& change) {
  const auto entry = checkpoints_.find(node);
  if (entry == checkpoints_.end()) return;
  Checkpoint& checkpoint = entry->second;
  order_.erase(priority_of(node, checkpoint));
  change(checkpoint);
  order_.emplace(priority_of(node, checkpoint), &checkpoint);
}

void CheckpointStore::renew(NodeId node, int64_t time) {
  update(node, [&](Checkpoint& checkpoint) {
    checkpoint.used = time;
    checkpoint.likely = true;
    checkpoint.point.spare = checkpoint.saved = false;
  });
}

void CheckpointStore::demote(NodeId node) {
  update(node, [](Checkpoint& checkpoint) {
    checkpoint.point.spare = true;
    checkpoint.likely = checkpoint.starts_turn = false;
  });
}

void CheckpointStore::evict_first(NodeId node) {
  demote(node);
  update(node, [](Checkpoint& checkpoint) { checkpoint.used = kOutdated; });
}

void CheckpointStore::evict(NodeId node) {
  const auto entry = checkpoints_.find(node);
  if (entry == checkpoints_.end()) return;
  on_evict_(entry->second);
  order_.erase(priority_of(node, entry->second));
  discard(entry->second);
  checkpoints_.erase(entry);
}

}  // namespace tessera
