// The KV cache manager: page pools that all sequences draw on, a tree for prefix caching, and the
// tiers to which both swap.
//
// Callers speak of positions and of costs in pages. A layer follows some of three rules:
//   Append      every token's entry stays, so a sequence can resume after any full page
//   Window      only the last tokens stay, in pages of another pool
//   Checkpoint  state of a fixed size is updated in place, and cannot be rewound
// Under the last two, a sequence can resume only at a checkpoint, its own or another's.
#pragma once

#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "kernels/device/types.h"
#include "kvcache/checkpoint_store.h"
#include "kvcache/page_pool.h"
#include "kvcache/prefix_tree.h"
#include "kvcache/retention.h"
#include "kvcache/tiers/options.h"
#include "kvcache/use_history.h"

namespace tessera {

class Tiers;
struct NamedBlock;
enum class Reach : uint8_t;
enum class Urgency : uint8_t;

// The pages and checkpoints that one sequence holds. Only KvCache changes it.
struct BlockTable {
  std::vector<PageId> pages;  // In the order of their positions.
  int published = 0;          // Leading pages that are in the prefix tree, and so read-only.
  int resumed_at = 0;         // The position of its prefix hit.
  bool superseded = false;    // The checkpoints up to there have given way to one of its own.
  Window window;
  std::vector<Checkpoint> checkpoints;  // By position. Stored once their pages are published.
};

// Tokens that only hold the place of an image's embeddings.
struct ImageKey {
  int32_t position = 0;
  int32_t end = 0;
  Digest digest{};

  bool operator==(const ImageKey&) const = default;
};

// Besides its tokens, what decides which pages a sequence can share.
struct Provenance {
  std::string_view salt;
  int prompt_length = std::numeric_limits<int>::max();  // Decode writes the tokens after these.
  std::span<const ImageKey> images;                     // Ascending.
};

// How far some tokens match the cache. It stays meaningful when the cache changes.
struct Match {
  int length = 0;
  std::optional<NodeId> node = 0;  // Empty if only a tier has its last page.
  NodeKey key;                     // Of that page.
};

// A prefix hit: the longest prefix from which every layer can resume. It is valid until the cache
// changes, and refers to what it was found with.
struct Hit {
  int position = 0;
  std::vector<NodeKey> path;      // A key for each page.
  std::vector<PageId> pages;      // The leading ones that are on the devices. A tier has the rest.
  bool loads_checkpoint = false;  // A tier has its checkpoint.
  std::optional<int> state_slot;  // Otherwise: holds the checkpointed state to start from.
  Match matched;                  // A checkpoint at its end would have made a longer hit.
  std::optional<NodeId> turn;     // The last checkpoint on its path that starts a chat turn.
  std::span<const Token> tokens;
  Provenance from;

  bool loads() const { return loads_checkpoint || pages.size() < path.size(); }
};

// What a queued sequence awaits from the disk.
struct Prefetch {
  bool begun = false;
  std::vector<BlockKey> blocks;
};

class KvCache {
 public:
  // A reply hits only pages that decode wrote, from the same position on. A prompt hits those that
  // prefill wrote, and failing that, if `prompts_reuse_replies`, any with its tokens.
  KvCache(int pages, int page_tokens, const Retention& retention = {},
          bool prompts_reuse_replies = true, const TierOptions& tiers = {});
  ~KvCache();
  KvCache(const KvCache&) = delete;
  KvCache& operator=(const KvCache&) = delete;

  int cached_pages() const { return tree_.idle_pages(); }
  int available_pages() const { return pool_.free_pages() + cached_pages(); }
  int used_pages() const { return pool_.size() - available_pages(); }
  const CheckpointStore& checkpoints() const { return checkpoints_; }
  TierStats tier_stats() const;

  int pages_for(int length) const { return (length + page_tokens_ - 1) / page_tokens_; }
  // The last position up to `length` at which another sequence could resume.
  int resume_point(int length) const;

  // The longest prefix hit among the pages that were published with the same salt, on the devices
  // or in host memory.
  Hit find(std::span<const Token> tokens, Provenance from = {}) const;
  // Whether find() would now go past its earlier match of these tokens. It takes one lookup.
  bool has_grown(const Match& match, std::span<const Token> tokens, Provenance from = {}) const;

  // How many of available_pages() it takes to hold `length` tokens.
  int cost(const Hit& hit, int length) const;
  int cost(const BlockTable& table, int length) const;

  // Steps that are launched from now on find all of the hit on the devices. A tier's checkpoint
  // goes straight to the sequence's own state slot, `live_state`.
  BlockTable acquire(const Hit& hit, int live_state = 0);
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
  // Withdraws from the cache all that the sequence published or hit, and whatever continues it.
  void distrust(const BlockTable& table);
  // For a sequence that will launch no more steps: frees its window and unstored checkpoints.
  void stop(BlockTable& table);
  // Empties the block table, which no step in flight may use. Published pages stay until evicted.
  void release(BlockTable& table, bool will_resume = false);

  // Copies what will be evicted next to host memory, so that allocation need not wait for that.
  void save_ahead();
  // With no sequence left: empties the devices' pools, into host memory as far as that has room.
  void swap_out();
  // Whether to wait for the disk before find(). The first call starts to read a longer hit, if
  // there is one and computing it, at `token_seconds` for a token, would not be quicker.
  bool awaits_disk(Prefetch& prefetch, std::span<const Token> tokens, Provenance from,
                   std::optional<double> token_seconds);
  bool disk_is_busy() const;
  bool poll_disk();  // Call while it is busy. True if awaits_disk() may have changed.

 private:
  // A node that a match can go on to.
  struct Child {
    NodeKey key;
    PageId page = kNoPage;  // If it is on the devices.
  };

  PageKey key_at(int position, std::span<const Token> tokens, Provenance from) const;
  Digest digest_after(const std::optional<NodeKey>& parent, PageKey key) const;
  Hit find(std::span<const Token> tokens, Provenance from, Reach reach) const;
  std::vector<Child> children(const Match& match, std::span<const Token> tokens, Provenance from,
                              Reach reach) const;
  void advance(Hit& hit, const Child& child, Reach reach) const;
  NodeId node_ending_at(const std::vector<PageId>& pages, int position) const;
  // The nodes that have a checkpoint, from `position` back to the start.
  std::vector<NodeId> checkpoints_before(const BlockTable& table, int position) const;

  void evict(PageId page);
  void extend_window(Window& window, int length);
  void publish_page(BlockTable& table, PageKey key);
  void store(BlockTable& table, Checkpoint checkpoint, int prompt_length);
  void supersede(BlockTable& table);
  int64_t record_use(const BlockTable& table);
  void settle_checkpoints(const BlockTable& table, int64_t time, bool will_resume);

  // In swapping.cpp.
  int first_key_page(int position) const;
  std::vector<NamedBlock> blocks_of(const Checkpoint& checkpoint) const;
  std::vector<NamedBlock> blocks_to_load(const Hit& hit) const;
  NamedBlock block_of(PageId page) const;
  bool tiers_have_checkpoint(std::span<const NodeKey> path, Reach reach) const;
  bool is_worth_saving(const Checkpoint& checkpoint) const;
  bool save(PageId page, Urgency urgency);
  bool save(const Checkpoint& checkpoint, Urgency urgency);
  void load(const Hit& hit, BlockTable& table, int live_state);
  void persist(const BlockTable& table);

  int page_tokens_;
  Retention retention_;
  bool prompts_reuse_replies_;
  Digest model_;
  PagePool pool_;
  PrefixTree tree_;
  CheckpointStore checkpoints_;
  std::unique_ptr<Tiers> tiers_;  // Null if there are none.
  UseHistory history_;
  int64_t clock_ = 0;  // Counts the tokens published, and ticks between other uses.
};

}  // namespace tessera
