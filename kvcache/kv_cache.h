// The cache manager: pools that all sequences draw on, and one prefix tree to share them by.
//
// Callers speak of positions and of costs in pages. A layer follows some of three rules:
//   Append      every token's entry stays, so a sequence can resume after any full page
//   Window      only the last tokens stay, in pages of another pool
//   Checkpoint  state of a fixed size is updated in place, and cannot be rewound
// Under the last two, a sequence can resume only where it or another has saved them.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "kernels/device/types.h"
#include "kvcache/checkpoint_store.h"
#include "kvcache/page_pool.h"
#include "kvcache/prefix_tree.h"
#include "kvcache/retention.h"

namespace tessera {

// What one sequence holds. Only KvCache changes it.
struct BlockTable {
  std::vector<PageId> pages;  // In the order of their positions.
  int published = 0;          // So many, from the first, are in the tree. They are never written.
  int resumed_at = 0;         // Its hit's position, until it has a save of its own.
  Window window;
  std::vector<Checkpoint> checkpoints;  // Rising. They wait for their pages to be published.
};

// How far the tree follows some tokens. It stays meaningful when the cache changes.
struct Match {
  int length = 0;
  NodeId node = 0;
};

// The longest prefix from which every layer can resume. It is valid until the cache changes.
struct Hit {
  int position = 0;
  std::vector<PageId> pages;
  std::optional<int> block;    // The saved state to start from.
  Match matched;               // A save at its end would have made a longer hit.
  std::optional<NodeId> turn;  // The last save on its way that starts a turn.
};

class KvCache {
 public:
  KvCache(int pages, int page_tokens, const Retention& retention = {});

  int cached_pages() const { return tree_.idle_pages(); }
  int available_pages() const { return pool_.free_pages() + cached_pages(); }
  int used_pages() const { return pool_.size() - available_pages(); }
  const CheckpointStore& checkpoints() const { return checkpoints_; }

  int pages_for(int length) const { return (length + page_tokens_ - 1) / page_tokens_; }
  // The last position up to `length` at which another sequence could resume.
  int resume_point(int length) const;

  // Only among what was published with the same `salt`.
  Hit find(std::span<const Token> tokens, std::string_view salt = {}) const;
  // Whether find() would now go past its earlier match of these tokens. It takes one lookup.
  bool has_grown(Match match, std::span<const Token> tokens, std::string_view salt = {}) const;

  // How many of available_pages() it takes to make room for `length` tokens.
  int cost(const Hit& hit, int length) const;
  int cost(const BlockTable& table, int length) const;

  BlockTable acquire(Hit hit);
  void extend(BlockTable& table, int length);  // Its cost must be available.

  // Before a step is launched, for a span that ends at `length`: makes room for it in the window,
  // and saves at the rising `points` within it. Gives the states that the step must write.
  std::vector<StateCheckpoint> prepare(BlockTable& table, int length,
                                       std::span<const CheckpointRequest> points);
  // After that step is launched: lets go of the window pages that it has passed.
  void slide(BlockTable& table, int length) { checkpoints_.windows().slide(table.window, length); }
  // Makes the save at `position`, if there is one, the next to be evicted.
  void outdate(const BlockTable& table, int position);
  // The last save up to `position` starts a turn of a chat. Templates drop a turn's reasoning only
  // when the next begins, many tool calls later. Until then, each hit beyond the save renews it.
  void mark_turn(const BlockTable& table, int position);

  // Offers the lease's first tokens to others. Their entries must be written before any step
  // that is launched from now on reads them.
  void publish(BlockTable& table, std::span<const Token> tokens, std::string_view salt = {});
  // Withdraws all that the lease has published or found, and whatever continues it.
  void distrust(const BlockTable& table);
  // For a lease that will launch no more steps: keeps only its appended pages.
  void stop(BlockTable& table);
  // Empties the lease, which no step in flight may use. What it published stays until evicted.
  void release(BlockTable& table);

 private:
  NodeId node_ending_at(const std::vector<PageId>& pages, int position) const;
  void supersede(BlockTable& table);

  int page_tokens_;
  Retention retention_;
  PagePool pool_;
  PrefixTree tree_;
  CheckpointStore checkpoints_;
};

}  // namespace tessera
