// Checkpoints: the sliding-window KV and recurrent state from which a sequence can resume after a
// node of the prefix tree.
#pragma once

#include <iterator>
#include <list>
#include <optional>
#include <unordered_map>
#include <vector>

#include "kvcache/prefix_tree.h"
#include "kvcache/retention.h"
#include "kvcache/window_pool.h"

namespace tessera {

struct CheckpointRequest {
  int position = 0;
  bool spare = false;   // Low priority: unlikely to be needed, or close to another.
  bool branch = false;  // Several prompts diverge after it.
};

struct Checkpoint {
  CheckpointRequest point;
  Window window;
  std::optional<int> state_slot;  // If the model has recurrent state.
  bool starts_turn = false;       // See KvCache::mark_turn().
};

// Owns the window pages and the checkpoints' state slots, and evicts checkpoints when either runs
// short.
class CheckpointStore {
 public:
  CheckpointStore(const Retention& retention, int page_tokens);

  WindowPool& windows() { return windows_; }
  int free_window_pages() const { return windows_.free_pages(); }
  int free_state_slots() const { return static_cast<int>(free_state_slots_.size()); }
  void reclaim_window_pages(int window_pages);

  // A checkpoint that the caller owns until it is stored or discarded. Empty if unstored
  // checkpoints hold every state slot or, for a spare checkpoint, if they and the protected ones
  // do.
  std::optional<Checkpoint> make(CheckpointRequest point, const Window& live);
  void store(NodeId node, Checkpoint checkpoint);
  void discard(Checkpoint& checkpoint);

  const Checkpoint* find(NodeId node) const;
  Checkpoint* find(NodeId node);
  // These do nothing for a node that has no checkpoint.
  void renew(NodeId node);   // Makes it no longer spare, and the last to be evicted.
  void demote(NodeId node);  // Makes it spare.
  void evict_first(NodeId node);
  void evict(NodeId node);

 private:
  struct Entry {
    NodeId node = 0;
    Checkpoint checkpoint;
  };
  using Order = std::list<Entry>;

  Order::iterator half_way() { return std::next(order_.begin(), std::ssize(order_) / 2); }
  Order::iterator first_unprotected();
  void move_before(Order::iterator place, NodeId node, bool spare);

  size_t state_slots_;
  WindowPool windows_;
  std::vector<int> free_state_slots_;
  Order order_;  // Eviction order: the next victim is first.
  std::unordered_map<NodeId, Order::iterator> entries_;
};

}  // namespace tessera
