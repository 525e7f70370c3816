#include "kvcache/kv_cache.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "kvcache/tiers/tiers.h"

namespace tessera {
namespace {

// A step waits for the whole of any copy that saves a page which it writes.
constexpr int kPagesPerCopy = 32;

// Enough to know a page again after several times as many have passed as the cache holds.
size_t history_size(int pages, const Tiers* tiers) {
  constexpr size_t kMostHostPages = 1 << 13;
  return 8 * (pages + (tiers != nullptr ? std::min(tiers->host_pages(), kMostHostPages) : 0)) + 1;
}

}  // namespace

KvCache::KvCache(int pages, int page_tokens, const Retention& retention, bool prompts_reuse_replies,
                 const TierOptions& tiers)
    : page_tokens_(page_tokens),
      retention_(retention),
      prompts_reuse_replies_(prompts_reuse_replies),
      model_(tiers.model),
      pool_(pages),
      tree_(pages),
      checkpoints_(retention, page_tokens,
                   [this](const Checkpoint& evicted) { save(evicted, Urgency::kNow); }),
      tiers_(tiers.host_bytes > 0 ? std::make_unique<Tiers>(tiers) : nullptr),
      history_(history_size(pages, tiers_.get())) {}

KvCache::~KvCache() = default;

int KvCache::resume_point(int length) const {
  return length -
         length % (retention_.needs_checkpoints() ? retention_.checkpoint_interval : page_tokens_);
}

NodeId KvCache::node_ending_at(const std::vector<PageId>& pages, int position) const {
  return tree_.id_of(position == 0 ? kNoPage : pages[position / page_tokens_ - 1]);
}

std::vector<NodeId> KvCache::checkpoints_before(const BlockTable& table, int position) const {
  std::vector<NodeId> nodes;
  if (!retention_.needs_checkpoints()) return nodes;
  const int last = resume_point(std::min(position, table.published * page_tokens_));
  for (int at = last; at > 0; at -= retention_.checkpoint_interval)
    if (const NodeId node = node_ending_at(table.pages, at); checkpoints_.find(node) != nullptr)
      nodes.push_back(node);
  return nodes;
}

int KvCache::cost(const Hit& hit, int length) const {
  const auto held = std::ranges::count_if(hit.pages, [&](PageId page) { return pool_.held(page); });
  return pages_for(length) - static_cast<int>(held);
}

int KvCache::cost(const BlockTable& table, int length) const {
  return std::max(0, pages_for(length) - static_cast<int>(table.pages.size()));
}

BlockTable KvCache::acquire(const Hit& hit, int live_state) {
  for (const PageId page : hit.pages) {
    if (!pool_.held(page)) tree_.set_held(page);
    pool_.hold(page);
  }
  BlockTable table{.pages = hit.pages,
                   .published = static_cast<int>(hit.pages.size()),
                   .resumed_at = hit.position};
  if (hit.turn) checkpoints_.renew(*hit.turn, ++clock_);
  if (hit.loads()) {
    load(hit, table, live_state);
    return table;
  }
  const NodeId node = node_ending_at(table.pages, hit.position);
  if (const Checkpoint* checkpoint = checkpoints_.find(node)) {
    table.window = checkpoints_.windows().share(checkpoint->window, hit.position);
    checkpoints_.renew(node, ++clock_);
  }
  return table;
}

void KvCache::extend(BlockTable& table, int length) {
  const int pages = cost(table, length);
  if (pages > available_pages()) throw std::logic_error("the cache's pool is overdrawn");
  for (int i = 0; i < pages; ++i) {
    if (pool_.free_pages() == 0) {
      const PageId page = tree_.next_victim();
      save(page, Urgency::kNow);
      evict(page);
    }
    table.pages.push_back(pool_.take());
    if (tiers_ && (i + 1) % kPagesPerCopy == 0) tiers_->host().flush();
  }
  if (tiers_) tiers_->host().flush();
}

void KvCache::evict(PageId page) {
  checkpoints_.evict(tree_.id_of(page));
  tree_.evict(page);
  pool_.recycle(page);
}

void KvCache::extend_window(Window& window, int length) {
  const int pages = checkpoints_.windows().cost(window, length);
  checkpoints_.reclaim_window_pages(pages);
  checkpoints_.windows().extend(window, length);
  if (!tiers_) return;
  for (const PageId page : std::span(window.pages).last(pages))
    tiers_->host().overwrite({BlockKind::kWindowPage, page});
}

std::vector<StateCheckpoint> KvCache::prepare(BlockTable& table, int length,
                                              std::span<const CheckpointRequest> points) {
  extend_window(table.window, length);

  std::vector<StateCheckpoint> states;
  const auto earlier = std::ssize(table.checkpoints);
  // If state slots are short, the last checkpoints are worth most.
  for (auto point = points.rbegin(); point != points.rend(); ++point) {
    std::optional<Checkpoint> checkpoint = checkpoints_.make(*point, table.window);
    if (!checkpoint) continue;
    if (const auto state_slot = checkpoint->state_slot)
      states.insert(states.begin(), {point->position, *state_slot});
    table.checkpoints.insert(table.checkpoints.begin() + earlier, std::move(*checkpoint));
  }
  if (tiers_) {
    // A long prompt takes its pages at once, and its first steps need not wait for the last ones.
    for (int i = table.published; i < pages_for(length); ++i)
      tiers_->host().overwrite({BlockKind::kPage, table.pages[i]});
    for (const StateCheckpoint& state : states)
      tiers_->host().overwrite({BlockKind::kState, state.state_slot});
    tiers_->host().flush();
  }
  return states;
}

void KvCache::outdate(const BlockTable& table, int position) {
  if (position <= table.published * page_tokens_)
    checkpoints_.evict_first(node_ending_at(table.pages, position));
}

void KvCache::mark_turn(const BlockTable& table, int position) {
  const std::vector<NodeId> nodes = checkpoints_before(table, position);
  if (nodes.empty()) return;
  for (const NodeId node : std::span(nodes).subspan(1)) {
    const Checkpoint& earlier = *checkpoints_.find(node);
    if (earlier.starts_turn && !earlier.point.branch) checkpoints_.demote(node);
  }
  checkpoints_.renew(nodes.front(), ++clock_);
  checkpoints_.update(nodes.front(), [](Checkpoint& checkpoint) { checkpoint.starts_turn = true; });
}

// Once a conversation has a later checkpoint, it needs only those that start a turn or a branch.
void KvCache::supersede(BlockTable& table) {
  if (std::exchange(table.superseded, true)) return;
  for (const NodeId node : checkpoints_before(table, table.resumed_at)) {
    const Checkpoint& checkpoint = *checkpoints_.find(node);
    if (!checkpoint.point.branch && !checkpoint.starts_turn) checkpoints_.demote(node);
  }
  if (!tiers_) return;
  for (const PageId page : std::span(table.pages).first(table.resumed_at / page_tokens_))
    for (const BlockKind kind : {BlockKind::kWindowPage, BlockKind::kState})
      tiers_->host().outdate({kind, tree_.key_of(page)});
}

void KvCache::publish(BlockTable& table, std::span<const Token> tokens, Provenance from) {
  for (; table.published < std::ssize(tokens) / page_tokens_; clock_ += page_tokens_)
    publish_page(table, key_at(table.published * page_tokens_, tokens, from));
  while (!table.checkpoints.empty() &&
         table.checkpoints.front().point.position <= std::ssize(tokens)) {
    store(table, std::move(table.checkpoints.front()), from.prompt_length);
    table.checkpoints.erase(table.checkpoints.begin());
  }
}

void KvCache::publish_page(BlockTable& table, PageKey key) {
  const int i = table.published++;
  const PageId parent = i == 0 ? kNoPage : table.pages[i - 1];
  const Digest digest =
      digest_after(i == 0 ? std::nullopt : std::optional(tree_.key_of(parent)), key);
  const PageId spare = tree_.insert(parent, key, digest, table.pages[i]);
  if (spare != kNoPage) pool_.recycle(spare);
}

// Without a reply's checkpoint, the next turn falls back on the prompt's. Without that, it falls
// back on the last that it shares with other prompts.
void KvCache::store(BlockTable& table, Checkpoint checkpoint, int prompt_length) {
  const int position = checkpoint.point.position;
  const bool in_prompt = position < prompt_length;
  int fallback = in_prompt ? 0 : resume_point(prompt_length - 1);
  if (in_prompt && !checkpoint.point.branch)
    for (const NodeId node : checkpoints_before(table, position - 1))
      if (const CheckpointRequest& earlier = checkpoints_.find(node)->point; earlier.branch)
        fallback = std::max(fallback, earlier.position);
  checkpoint.root = tree_.root_of(table.pages.front());
  for (int i = first_key_page(position); i < position / page_tokens_; ++i)
    checkpoint.keys.push_back(tree_.key_of(table.pages[i]));
  checkpoint.used = ++clock_;
  checkpoint.worth = position - fallback;
  checkpoint.likely = in_prompt && !checkpoint.point.spare;
  if (checkpoint.likely) supersede(table);
  checkpoints_.store(node_ending_at(table.pages, position), std::move(checkpoint));
}

void KvCache::distrust(const BlockTable& table) {
  if (table.published > 0) tree_.hide(table.pages.front());
  if (!tiers_) return;
  for (const PageId page : std::span(table.pages).first(table.published))
    for (const BlockKind kind : kBlockKinds) tiers_->erase({kind, tree_.key_of(page)});
}

void KvCache::stop(BlockTable& table) {
  checkpoints_.windows().release(table.window);
  for (Checkpoint& checkpoint : table.checkpoints) checkpoints_.discard(checkpoint);
  table.checkpoints.clear();
}

// The time by which a sequence's pages are evicted. If it had to compute most of them again, that
// is the time of their use before, as in LIRS. Conversations that take turns in too small a cache
// would otherwise each evict the next, and none would ever hit.
int64_t KvCache::record_use(const BlockTable& table) {
  if (tree_.is_hidden(tree_.root_of(table.pages.front()))) return 0;
  const int64_t now = ++clock_;
  int64_t before = now;
  int recomputed = 0;
  for (int i = 0; i < table.published; ++i) {
    const std::optional<int64_t> last = history_.record(tree_.key_of(table.pages[i]), now);
    if (!last || i * page_tokens_ < table.resumed_at) continue;
    before = std::min(before, *last);
    ++recomputed;
  }
  return 2 * recomputed > table.published ? before : now;
}

// Its checkpoints age with its pages, and the last is where it is likely to go on.
void KvCache::settle_checkpoints(const BlockTable& table, int64_t time, bool will_resume) {
  const std::vector<NodeId> nodes = checkpoints_before(table, table.published * page_tokens_);
  for (const NodeId node : nodes) {
    checkpoints_.update(node, [&](Checkpoint& checkpoint) {
      if (node == nodes.front()) checkpoint.likely = true;
      if (node == nodes.front() && will_resume) checkpoint.worth = checkpoint.point.position;
      if (!checkpoint.likely) return;
      const bool own = checkpoint.point.position > table.resumed_at && !checkpoint.point.branch;
      checkpoint.used = own ? time : std::max(checkpoint.used, time);
      checkpoint.saved = false;
    });
  }
}

void KvCache::release(BlockTable& table, bool will_resume) {
  stop(table);
  if (table.published > 0) {
    const int64_t time = record_use(table);
    for (const PageId page : std::span(table.pages).first(table.published)) tree_.touch(page, time);
    settle_checkpoints(table, time, will_resume);
    if (!will_resume) persist(table);
  }
  for (int i = static_cast<int>(table.pages.size()) - 1; i >= 0; --i) {
    const PageId page = table.pages[i];
    pool_.drop(page);
    if (pool_.held(page)) continue;
    const bool kept = i < table.published && tree_.set_idle(page);
    if (!kept) pool_.recycle(page);
  }
  table = {};
}

}  // namespace tessera
