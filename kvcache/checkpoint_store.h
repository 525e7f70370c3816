// Saves: the window and the state from which a sequence can resume after a node of the prefix tree.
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
  bool spare = false;   // It is unlikely to be needed, or another is not far behind.
  bool branch = false;  // Several prompts part after it.
};

struct Checkpoint {
  CheckpointRequest point;
  Window window;
  std::optional<int> block;  // If the model has state.
  bool starts_turn = false;  // See KvCache::mark_turn().
};

// It owns the window pages and the blocks, and evicts its saves when they run short.
class CheckpointStore {
 public:
  CheckpointStore(const Retention& retention, int page_tokens);

  WindowPool& windows() { return windows_; }
  int free_window_pages() const { return windows_.free_pages(); }
  int free_blocks() const { return static_cast<int>(free_blocks_.size()); }
  void make_room(int window_pages);

  // A save that belongs to the caller until it is stored or discarded. Nothing, if all blocks
  // belong to such saves or, for a spare one, to them and the safe ones.
  std::optional<Checkpoint> make(CheckpointRequest point, const Window& live);
  void store(NodeId node, Checkpoint checkpoint);
  void discard(Checkpoint& checkpoint);

  const Checkpoint* find(NodeId node) const;
  Checkpoint* find(NodeId node);
  // These do nothing for a node that has no save.
  void renew(NodeId node);   // It is no longer spare, and the last to be evicted.
  void demote(NodeId node);  // It becomes spare.
  void evict_first(NodeId node);
  void evict(NodeId node);

 private:
  struct Entry {
    NodeId node = 0;
    Checkpoint checkpoint;
  };
  using Order = std::list<Entry>;

  Order::iterator half_way() { return std::next(order_.begin(), std::ssize(order_) / 2); }
  Order::iterator first_unsafe();
  void move_before(Order::iterator place, NodeId node, bool spare);

  size_t blocks_;
  WindowPool windows_;
  std::vector<int> free_blocks_;
  Order order_;  // The next to be evicted first.
  std::unordered_map<NodeId, Order::iterator> entries_;
};

}  // namespace tessera
