// The KV cache manager: page pools that all sequences draw on, and a tree for prefix caching.
//
// Callers speak of positions and of costs in pages. A layer follows some of three rules:
//   Append      every token's entry stays, so a sequence can resume after any full page
//   Window      only the last tokens stay, in pages of another pool
//   Checkpoint  state of a fixed size is updated in place, and cannot be rewound
// Under the last two, a sequence can resume only at a checkpoint, its own or another's.
#pragma once

#include <limits>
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

// The pages and checkpoints that one sequence holds. Only KvCache changes it.
struct BlockTable {
  std::vector<PageId> pages;  // In the order of their positions.
  int published = 0;          // Leading pages that are in the prefix tree, and so read-only.
  int resumed_at = 0;  // The position of its prefix hit, until it has a checkpoint of its own.
  Window window;
  std::vector<Checkpoint> checkpoints;  // By position. Stored once their pages are published.
};

// Besides its tokens, what decides which pages a sequence can share.
struct Provenance {
  std::string_view salt;
  int prompt_length = std::numeric_limits<int>::max();  // Decode writes the tokens after these.
};

// How far some tokens match the prefix tree. It stays meaningful when the cache changes.
struct Match {
  int length = 0;
  NodeId node = 0;
};

// A prefix hit: the longest prefix from which every layer can resume. It is valid until the cache
// changes.
struct Hit {
  int position = 0;
  std::vector<PageId> pages;
  std::optional<int> state_slot;  // Holds the checkpointed state to start from.
  Match matched;                  // A checkpoint at its end would have made a longer hit.
  std::optional<NodeId> turn;     // The last checkpoint on its path that starts a chat turn.
};

class KvCache {
 public:
  // A reply hits only pages that decode wrote, from the same position on. A prompt hits those that
  // prefill wrote, and failing that, if `prompts_reuse_replies`, any with its tokens.
  KvCache(int pages, int page_tokens, const Retention& retention = {},
          bool prompts_reuse_replies = true);

  int cached_pages() const { return tree_.idle_pages(); }
  int available_pages() const { return pool_.free_pages() + cached_pages(); }
  int used_pages() const { return pool_.size() - available_pages(); }
  const CheckpointStore& checkpoints() const { return checkpoints_; }

  int pages_for(int length) const { return (length + page_tokens_ - 1) / page_tokens_; }
  // The last position up to `length` at which another sequence could resume.
  int resume_point(int length) const;

  // The longest prefix hit among the pages that were published with the same salt.
  Hit find(std::span<const Token> tokens, Provenance from = {}) const;
  // Whether find() would now go past its earlier match of these tokens. It takes one lookup.
  bool has_grown(Match match, std::span<const Token> tokens, Provenance from = {}) const;

  // How many of available_pages() it takes to hold `length` tokens.
  int cost(const Hit& hit, int length) const;
  int cost(const BlockTable& table, int length) const;

  BlockTable acquire(Hit hit);
  void extend(BlockTable& table, int length);  // Its cost must be available.

  // Before a step is launched, for a span that ends at `length`: allocates its window pages, and
  // checkpoints at the rising `points` within it. Returns the states that the step must write.
  std::vector<StateCheckpoint> prepare(BlockTable& table, int length,
                                       std::span<const CheckpointRequest> points);
  // After that step is launched: releases the pages that have slid out of the window.
  void slide(BlockTable& table, int length) { checkpoints_.windows().slide(table.window, length); }
  // Makes the checkpoint at `position`, if there is one, the next to be evicted.
  void outdate(const BlockTable& table, int position);
  // Marks the last checkpoint up to `position` as the start of a chat turn. Templates drop a turn's
  // reasoning only when the next begins, many tool calls later. Until then, each hit beyond the
  // checkpoint renews it.
  void mark_turn(const BlockTable& table, int position);

  // Adds the full pages of `tokens` to the prefix tree. Their KV entries must be written before any
  // step that is launched from now on reads them.
  void publish(BlockTable& table, std::span<const Token> tokens, Provenance from = {});
  // Withdraws from the prefix tree all that the sequence published or hit, and whatever continues
  // it.
  void distrust(const BlockTable& table);
  // For a sequence that will launch no more steps: frees its window and unstored checkpoints.
  void stop(BlockTable& table);
  // Empties the block table, which no step in flight may use. Published pages stay until evicted.
  void release(BlockTable& table);

 private:
  PageKey key_at(int position, std::span<const Token> tokens, Provenance from) const;
  std::vector<PageId> next_pages(Match match, std::span<const Token> tokens, Provenance from) const;
  void advance(Hit& hit, PageId page) const;
  NodeId node_ending_at(const std::vector<PageId>& pages, int position) const;
  void supersede(BlockTable& table);

  int page_tokens_;
  Retention retention_;
  bool prompts_reuse_replies_;
  PagePool pool_;
  PrefixTree tree_;
  CheckpointStore checkpoints_;
};

}  // namespace tessera
