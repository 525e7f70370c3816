// Swapping: which pages and checkpoints the KvCache gives to the tiers, and how it takes them back.
#include <algorithm>
#include <limits>
#include <utility>

#include "kvcache/kv_cache.h"
#include "kvcache/tiers/tiers.h"

namespace tessera {
namespace {

// A checkpoint that spares less is about as quick to compute as to copy out and back.
constexpr int kMinSavedIntervals = 2;

}  // namespace

TierStats KvCache::tier_stats() const { return tiers_ ? tiers_->stats() : TierStats{}; }
bool KvCache::disk_is_busy() const { return tiers_ && tiers_->busy(); }
bool KvCache::poll_disk() { return tiers_ && tiers_->poll(); }

// A checkpoint's blocks are named after the nodes from this page to its own.
int KvCache::first_key_page(int position) const {
  const int last = position / page_tokens_ - 1;
  return retention_.window > 0 ? std::min(checkpoints_.windows().first_page(position), last) : last;
}

NamedBlock KvCache::block_of(PageId page) const {
  return {{BlockKind::kPage, page}, {BlockKind::kPage, tree_.key_of(page)}, tree_.recency_of(page)};
}

std::vector<NamedBlock> KvCache::blocks_of(const Checkpoint& checkpoint) const {
  std::vector<NamedBlock> blocks;
  const int pages = checkpoint.point.position / page_tokens_;
  const auto add = [&](BlockKind kind, int index, int page) {
    blocks.push_back({{kind, index},
                      {kind, checkpoint.keys[page - first_key_page(checkpoint.point.position)]},
                      {checkpoint.used, pages},
                      checkpoint.point.branch || checkpoint.starts_turn});
  };
  const Window& window = checkpoint.window;
  for (int i = window.first; i < std::ssize(window.pages); ++i)
    add(BlockKind::kWindowPage, window.pages[i], i);
  if (checkpoint.state_slot) add(BlockKind::kState, *checkpoint.state_slot, pages - 1);
  return blocks;
}

// In place of a block's index, each has that of its page in the sequence.
std::vector<NamedBlock> KvCache::blocks_to_load(const Hit& hit) const {
  std::vector<NamedBlock> blocks;
  const auto pages = static_cast<int>(hit.path.size());
  const auto add_from = [&](BlockKind kind, int first) {
    for (int i = first; i < pages; ++i)
      blocks.push_back({{kind, i}, {kind, hit.path[i]}, {clock_ + 1, i}});
  };
  add_from(BlockKind::kPage, static_cast<int>(hit.pages.size()));
  if (hit.loads_checkpoint && retention_.window > 0)
    add_from(BlockKind::kWindowPage, checkpoints_.windows().first_page(hit.position));
  if (hit.loads_checkpoint && retention_.checkpoint_slots > 0)
    add_from(BlockKind::kState, pages - 1);
  return blocks;
}

bool KvCache::tiers_have_checkpoint(std::span<const NodeKey> path, Reach reach) const {
  const int position = static_cast<int>(path.size()) * page_tokens_;
  if (!tiers_ || resume_point(position) != position) return false;
  if (retention_.checkpoint_slots > 0 && !tiers_->has({BlockKind::kState, path.back()}, reach))
    return false;
  const auto has_window_page = [&](const NodeKey& key) {
    return tiers_->has({BlockKind::kWindowPage, key}, reach);
  };
  return retention_.window == 0 ||
         std::ranges::all_of(path.subspan(checkpoints_.windows().first_page(position)),
                             has_window_page);
}

bool KvCache::is_worth_saving(const Checkpoint& checkpoint) const {
  return checkpoint.likely &&
         checkpoint.worth >= kMinSavedIntervals * retention_.checkpoint_interval &&
         !tree_.is_hidden(checkpoint.root);
}

// These two are false if they should be called again later.
bool KvCache::save(PageId page, Urgency urgency) {
  if (!tiers_ || tree_.is_hidden(tree_.root_of(page))) return true;
  const Checkpoint* checkpoint = checkpoints_.find(tree_.id_of(page));
  return (checkpoint == nullptr || save(*checkpoint, urgency)) &&
         tiers_->host().save(block_of(page), urgency);
}

bool KvCache::save(const Checkpoint& checkpoint, Urgency urgency) {
  if (!tiers_ || !is_worth_saving(checkpoint)) return true;
  return std::ranges::all_of(blocks_of(checkpoint), [&](const NamedBlock& block) {
    return tiers_->host().save(block, urgency);
  });
}

// Saving every page as it is written would fill the host's memory with copies of the newest, which
// the devices keep anyway.
void KvCache::save_ahead() {
  if (!tiers_) return;
  const auto lead = static_cast<int>(std::min<size_t>(pool_.size() / 2, tiers_->host_pages() / 4));
  while (pool_.free_pages() + tree_.saved_pages() < lead) {
    const PageId page = tree_.first_unsaved();
    if (page == kNoPage || !save(page, Urgency::kAhead)) break;
    tree_.set_saved(page);
  }
  for (const NodeId node : checkpoints_.endangered()) {
    const Checkpoint& checkpoint = *checkpoints_.find(node);
    if (checkpoint.saved || !is_worth_saving(checkpoint)) continue;
    if (!save(checkpoint, Urgency::kAhead)) break;
    checkpoints_.update(node, [](Checkpoint& own) { own.saved = true; });
  }
  tiers_->host().flush();
}

// The least recent pages go first, and are not copied if the rest would displace them.
void KvCache::swap_out() {
  while (cached_pages() > 0) {
    const PageId page = tree_.next_victim();
    if (tiers_ && std::cmp_less_equal(cached_pages(), tiers_->host_pages()))
      save(page, Urgency::kNow);
    evict(page);
  }
  if (tiers_) tiers_->host().finish();
}

void KvCache::load(const Hit& hit, BlockTable& table, int live_state) {
  std::vector<NamedBlock> blocks = blocks_to_load(hit);
  // Making room on the devices saves other blocks, which could evict these.
  for (const NamedBlock& block : blocks) tiers_->host().hold(block.key);
  extend(table, hit.position);
  if (hit.loads_checkpoint) {
    table.window = checkpoints_.windows().empty_at(hit.position);
    extend_window(table.window, hit.position);
  }
  for (NamedBlock& named : blocks) {
    auto& [kind, index] = named.block;
    index = kind == BlockKind::kState
                ? live_state
                : (kind == BlockKind::kPage ? table.pages : table.window.pages)[index];
  }
  tiers_->load(blocks);
  for (const NamedBlock& block : blocks) tiers_->host().drop(block.key);

  while (table.published < std::ssize(hit.path)) {
    PageKey key = key_at(table.published * page_tokens_, hit.tokens, hit.from);
    key.decoded = hit.path[table.published].decoded;
    publish_page(table, key);
  }
}

// Without a checkpoint after them, pages are of no use.
void KvCache::persist(const BlockTable& table) {
  if (!tiers_ || !tiers_->has_disk() || tree_.is_hidden(tree_.root_of(table.pages.front()))) return;
  std::vector<NamedBlock> blocks;
  size_t useful = 0;
  for (const PageId page : std::span(table.pages).first(table.published)) {
    blocks.push_back(block_of(page));
    const Checkpoint* checkpoint = checkpoints_.find(tree_.id_of(page));
    const bool kept = checkpoint != nullptr && is_worth_saving(*checkpoint);
    if (kept) std::ranges::copy(blocks_of(*checkpoint), std::back_inserter(blocks));
    if (kept || !retention_.needs_checkpoints() ||
        tree_.recency_of(page).depth * page_tokens_ < table.resumed_at)
      useful = blocks.size();
  }
  tiers_->persist(std::span(blocks).first(useful));
}

bool KvCache::awaits_disk(Prefetch& prefetch, std::span<const Token> tokens, Provenance from,
                          std::optional<double> token_seconds) {
  if (!tiers_ || !tiers_->has_disk()) return false;
  if (!std::exchange(prefetch.begun, true)) {
    const Hit hit = find(tokens, from, Reach::kDisk);
    if (const int gain = hit.position - find(tokens, from).position; gain > 0) {
      const std::vector<NamedBlock> blocks = blocks_to_load(hit);
      tiers_->prefetch(blocks, gain * token_seconds.value_or(std::numeric_limits<float>::max()));
      for (const NamedBlock& block : blocks) prefetch.blocks.push_back(block.key);
    }
  }
  while (!prefetch.blocks.empty() && !tiers_->is_arriving(prefetch.blocks.back()))
    prefetch.blocks.pop_back();
  return !prefetch.blocks.empty();
}

}  // namespace tessera
