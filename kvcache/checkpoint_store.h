// Checkpoints: the sliding-window KV and recurrent state from which a sequence can resume after a
// node of the prefix tree.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <unordered_map>
#include <utility>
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

  // Once it is stored.
  NodeId root = 0;            // The first node on its path.
  std::vector<NodeKey> keys;  // Of its window pages, or else just of its own node.
  int64_t used = 0;           // On KvCache's clock.
  int worth = 0;              // The tokens that a hit on it spares.
  bool likely = false;        // A next request is likely to resume here, so the tiers keep it.
  bool saved = false;         // The host tier has been offered it since its last use.
  bool starts_turn = false;   // See KvCache::mark_turn().
};

// Owns the window pages and the checkpoints' state slots, and evicts checkpoints when either runs
// short.
class CheckpointStore {
 public:
  using Visitor = std::function<void(const Checkpoint&)>;

  // `on_evict` sees a checkpoint while it still has its window and its state slot.
  CheckpointStore(const Retention& retention, int page_tokens, Visitor on_evict);

  WindowPool& windows() { return windows_; }
  const WindowPool& windows() const { return windows_; }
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
  // The nodes of those that may be evicted soon.
  std::vector<NodeId> endangered() const;

  // These do nothing for a node that has no checkpoint.
  void update(NodeId node, const std::function<void(Checkpoint&)>& change);
  void renew(NodeId node, int64_t time);  // Makes it likely, and no longer spare.
  void demote(NodeId node);               // Makes it spare, and no longer likely.
  void evict_first(NodeId node);
  void evict(NodeId node);

 private:
  using Priority = std::pair<int64_t, NodeId>;  // The lowest is evicted first.

  static Priority priority_of(NodeId node, const Checkpoint& checkpoint);
  std::vector<NodeId> window_victims() const;
  std::optional<NodeId> state_victim(bool for_spare) const;

  Retention retention_;
  Visitor on_evict_;
  WindowPool windows_;
  std::vector<int> free_state_slots_;
  std::unordered_map<NodeId, Checkpoint> checkpoints_;
  std::map<Priority, const Checkpoint*> order_;
};

}  // namespace tessera
