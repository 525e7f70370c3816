#include "kvcache/kv_cache.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace tessera {

KvCache::KvCache(int pages, int page_tokens, const Retention& retention, bool prompts_reuse_replies)
    : page_tokens_(page_tokens),
      retention_(retention),
      prompts_reuse_replies_(prompts_reuse_replies),
      pool_(pages),
      tree_(pages),
      checkpoints_(retention, page_tokens) {}

int KvCache::resume_point(int length) const {
  return length -
         length % (retention_.needs_checkpoints() ? retention_.checkpoint_interval : page_tokens_);
}

NodeId KvCache::node_ending_at(const std::vector<PageId>& pages, int position) const {
  return tree_.id_of(position == 0 ? kNoPage : pages[position / page_tokens_ - 1]);
}

PageKey KvCache::key_at(int position, std::span<const Token> tokens, Provenance from) const {
  return {tokens.subspan(position, page_tokens_), from.salt,
          std::clamp(position + page_tokens_ - from.prompt_length, 0, page_tokens_)};
}

std::vector<PageId> KvCache::next_pages(Match match, std::span<const Token> tokens,
                                        Provenance from) const {
  if (match.length + page_tokens_ > std::ssize(tokens)) return {};
  const PageKey key = key_at(match.length, tokens, from);
  return tree_.find(match.node, key, key.decoded > 0 || !prompts_reuse_replies_);
}

void KvCache::advance(Hit& hit, PageId page) const {
  hit.pages.push_back(page);
  hit.matched = {hit.matched.length + page_tokens_, tree_.id_of(page)};
  if (!retention_.needs_checkpoints()) {
    hit.position = hit.matched.length;
  } else if (const Checkpoint* checkpoint = checkpoints_.find(tree_.id_of(page))) {
    hit.position = hit.matched.length;
    hit.state_slot = checkpoint->state_slot;
    if (checkpoint->starts_turn) hit.turn = tree_.id_of(page);
  }
}

// The same tokens can lie on several paths, if one was prefilled where another was decoded.
Hit KvCache::find(std::span<const Token> tokens, Provenance from) const {
  const auto reach = [](const Hit& hit) { return std::pair(hit.position, hit.matched.length); };
  Hit best;
  for (std::vector<Hit> paths(1); !paths.empty();) {
    const std::vector<PageId> pages = next_pages(paths.back().matched, tokens, from);
    Hit hit = std::move(paths.back());
    paths.pop_back();
    for (size_t i = pages.size(); i > 1; --i) advance(paths.emplace_back(hit), pages[i - 1]);
    if (!pages.empty())
      advance(paths.emplace_back(std::move(hit)), pages.front());
    else if (reach(hit) > reach(best))
      best = std::move(hit);
  }
  best.pages.resize(best.position / page_tokens_);
  return best;
}

bool KvCache::has_grown(Match match, std::span<const Token> tokens, Provenance from) const {
  return !next_pages(match, tokens, from).empty();
}

int KvCache::cost(const Hit& hit, int length) const {
  const auto held = std::ranges::count_if(hit.pages, [&](PageId page) { return pool_.held(page); });
  return pages_for(length) - static_cast<int>(held);
}

int KvCache::cost(const BlockTable& table, int length) const {
  return std::max(0, pages_for(length) - static_cast<int>(table.pages.size()));
}

BlockTable KvCache::acquire(Hit hit) {
  for (const PageId page : hit.pages) {
    if (!pool_.held(page)) tree_.set_held(page);
    pool_.hold(page);
  }
  BlockTable table{.pages = std::move(hit.pages),
                   .published = hit.position / page_tokens_,
                   .resumed_at = hit.position};
  const NodeId node = node_ending_at(table.pages, hit.position);
  if (const Checkpoint* checkpoint = checkpoints_.find(node)) {
    table.window = checkpoints_.windows().share(checkpoint->window, hit.position);
    checkpoints_.renew(node);
  }
  if (hit.turn) checkpoints_.renew(*hit.turn);
  return table;
}

void KvCache::extend(BlockTable& table, int length) {
  const int pages = cost(table, length);
  if (pages > available_pages()) throw std::logic_error("the cache's pool is overdrawn");
  for (int i = 0; i < pages; ++i) {
    if (pool_.free_pages() == 0) {
      const auto [page, node] = tree_.evict();
      pool_.recycle(page);
      checkpoints_.evict(node);
    }
    table.pages.push_back(pool_.take());
  }
}

std::vector<StateCheckpoint> KvCache::prepare(BlockTable& table, int length,
                                              std::span<const CheckpointRequest> points) {
  checkpoints_.reclaim_window_pages(checkpoints_.windows().cost(table.window, length));
  checkpoints_.windows().extend(table.window, length);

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
  return states;
}

void KvCache::outdate(const BlockTable& table, int position) {
  if (position <= table.published * page_tokens_)
    checkpoints_.evict_first(node_ending_at(table.pages, position));
}

void KvCache::mark_turn(const BlockTable& table, int position) {
  if (!retention_.needs_checkpoints()) return;
  const int last = resume_point(std::min(position, table.published * page_tokens_));
  for (int at = last; at > 0; at -= retention_.checkpoint_interval) {
    const NodeId node = node_ending_at(table.pages, at);
    if (Checkpoint* checkpoint = checkpoints_.find(node)) {
      checkpoint->starts_turn = true;
      checkpoints_.renew(node);
      return;
    }
  }
}

// Once a conversation has a later checkpoint, it needs only those that start a turn or a branch.
void KvCache::supersede(BlockTable& table) {
  for (int at = std::exchange(table.resumed_at, 0); at > 0; at -= retention_.checkpoint_interval) {
    const NodeId node = node_ending_at(table.pages, at);
    const Checkpoint* checkpoint = checkpoints_.find(node);
    if (checkpoint != nullptr && !checkpoint->point.spare && !checkpoint->point.branch &&
        !checkpoint->starts_turn)
      checkpoints_.demote(node);
  }
}

void KvCache::publish(BlockTable& table, std::span<const Token> tokens, Provenance from) {
  for (; table.published < std::ssize(tokens) / page_tokens_; ++table.published) {
    const int i = table.published;
    const PageId parent = i == 0 ? kNoPage : table.pages[i - 1];
    const PageId spare =
        tree_.insert(parent, key_at(i * page_tokens_, tokens, from), table.pages[i]);
    if (spare != kNoPage) pool_.recycle(spare);
  }
  while (!table.checkpoints.empty() &&
         table.checkpoints.front().point.position <= std::ssize(tokens)) {
    Checkpoint& checkpoint = table.checkpoints.front();
    if (checkpoint.state_slot && !checkpoint.point.spare) supersede(table);
    const NodeId node = node_ending_at(table.pages, checkpoint.point.position);
    checkpoints_.store(node, std::move(checkpoint));
    table.checkpoints.erase(table.checkpoints.begin());
  }
}

void KvCache::distrust(const BlockTable& table) {
  if (table.published > 0) tree_.hide(table.pages.front());
}

void KvCache::stop(BlockTable& table) {
  checkpoints_.windows().release(table.window);
  for (Checkpoint& checkpoint : table.checkpoints) checkpoints_.discard(checkpoint);
  table.checkpoints.clear();
}

void KvCache::release(BlockTable& table) {
  stop(table);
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
