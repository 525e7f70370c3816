#include "kvcache/kv_cache.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace tessera {

KvCache::KvCache(int pages, int page_tokens, const Retention& retention)
    : page_tokens_(page_tokens),
      retention_(retention),
      pool_(pages),
      tree_(pages),
      saves_(retention, page_tokens) {}

int KvCache::resume_point(int length) const {
  return length - length % (retention_.needs_saves() ? retention_.save_interval : page_tokens_);
}

NodeId KvCache::node_ending_at(const std::vector<PageId>& pages, int position) const {
  return tree_.id_of(position == 0 ? kNoPage : pages[position / page_tokens_ - 1]);
}

Hit KvCache::find(std::span<const Token> tokens, std::string_view salt) const {
  Hit hit;
  PageId page = kNoPage;
  while (hit.matched.length + page_tokens_ <= std::ssize(tokens)) {
    page = tree_.find(page, tokens.subspan(hit.matched.length, page_tokens_), salt);
    if (page == kNoPage) break;
    hit.pages.push_back(page);
    hit.matched = {hit.matched.length + page_tokens_, tree_.id_of(page)};
    if (!retention_.needs_saves()) {
      hit.position = hit.matched.length;
    } else if (const Save* save = saves_.find(tree_.id_of(page))) {
      hit.position = hit.matched.length;
      hit.block = save->block;
      if (save->starts_turn) hit.turn = tree_.id_of(page);
    }
  }
  hit.pages.resize(hit.position / page_tokens_);
  return hit;
}

bool KvCache::has_grown(Match match, std::span<const Token> tokens, std::string_view salt) const {
  return match.length + page_tokens_ <= std::ssize(tokens) &&
         tree_.has_child(match.node, tokens.subspan(match.length, page_tokens_), salt);
}

int KvCache::cost(const Hit& hit, int length) const {
  const auto held = std::ranges::count_if(hit.pages, [&](PageId page) { return pool_.held(page); });
  return pages_for(length) - static_cast<int>(held);
}

int KvCache::cost(const Lease& lease, int length) const {
  return std::max(0, pages_for(length) - static_cast<int>(lease.pages.size()));
}

Lease KvCache::acquire(Hit hit) {
  for (const PageId page : hit.pages) {
    if (!pool_.held(page)) tree_.set_held(page);
    pool_.hold(page);
  }
  Lease lease{.pages = std::move(hit.pages),
              .published = hit.position / page_tokens_,
              .resumed_at = hit.position};
  const NodeId node = node_ending_at(lease.pages, hit.position);
  if (const Save* save = saves_.find(node)) {
    lease.window = saves_.windows().share(save->window, hit.position);
    saves_.renew(node);
  }
  if (hit.turn) saves_.renew(*hit.turn);
  return lease;
}

void KvCache::extend(Lease& lease, int length) {
  const int pages = cost(lease, length);
  if (pages > available_pages()) throw std::logic_error("the cache's pool is overdrawn");
  for (int i = 0; i < pages; ++i) {
    if (pool_.free_pages() == 0) {
      const auto [page, node] = tree_.evict();
      pool_.recycle(page);
      saves_.evict(node);
    }
    lease.pages.push_back(pool_.take());
  }
}

std::vector<StateSave> KvCache::prepare(Lease& lease, int length,
                                        std::span<const SavePoint> points) {
  saves_.make_room(saves_.windows().cost(lease.window, length));
  saves_.windows().extend(lease.window, length);

  std::vector<StateSave> states;
  const auto earlier = std::ssize(lease.saves);
  // If blocks are short, the last saves are worth most.
  for (auto point = points.rbegin(); point != points.rend(); ++point) {
    std::optional<Save> save = saves_.make(*point, lease.window);
    if (!save) continue;
    if (const auto block = save->block) states.insert(states.begin(), {point->position, *block});
    lease.saves.insert(lease.saves.begin() + earlier, std::move(*save));
  }
  return states;
}

void KvCache::outdate(const Lease& lease, int position) {
  if (position <= lease.published * page_tokens_)
    saves_.evict_first(node_ending_at(lease.pages, position));
}

void KvCache::mark_turn(const Lease& lease, int position) {
  if (!retention_.needs_saves()) return;
  const int last = resume_point(std::min(position, lease.published * page_tokens_));
  for (int at = last; at > 0; at -= retention_.save_interval) {
    const NodeId node = node_ending_at(lease.pages, at);
    if (Save* save = saves_.find(node)) {
      save->starts_turn = true;
      saves_.renew(node);
      return;
    }
  }
}

// A conversation that has a later save needs only those that start a turn or a branch.
void KvCache::supersede(Lease& lease) {
  for (int at = std::exchange(lease.resumed_at, 0); at > 0; at -= retention_.save_interval) {
    const NodeId node = node_ending_at(lease.pages, at);
    const Save* save = saves_.find(node);
    if (save != nullptr && !save->point.spare && !save->point.branch && !save->starts_turn)
      saves_.demote(node);
  }
}

void KvCache::publish(Lease& lease, std::span<const Token> tokens, std::string_view salt) {
  for (; lease.published < std::ssize(tokens) / page_tokens_; ++lease.published) {
    const int i = lease.published;
    const PageId parent = i == 0 ? kNoPage : lease.pages[i - 1];
    const PageId spare =
        tree_.insert(parent, tokens.subspan(i * page_tokens_, page_tokens_), salt, lease.pages[i]);
    if (spare != kNoPage) pool_.recycle(spare);
  }
  while (!lease.saves.empty() && lease.saves.front().point.position <= std::ssize(tokens)) {
    Save& save = lease.saves.front();
    if (save.block && !save.point.spare) supersede(lease);
    const NodeId node = node_ending_at(lease.pages, save.point.position);
    saves_.store(node, std::move(save));
    lease.saves.erase(lease.saves.begin());
  }
}

void KvCache::distrust(const Lease& lease) {
  if (lease.published > 0) tree_.hide(lease.pages.front());
}

void KvCache::stop(Lease& lease) {
  saves_.windows().release(lease.window);
  for (Save& save : lease.saves) saves_.discard(save);
  lease.saves.clear();
}

void KvCache::release(Lease& lease) {
  stop(lease);
  for (int i = static_cast<int>(lease.pages.size()) - 1; i >= 0; --i) {
    const PageId page = lease.pages[i];
    pool_.drop(page);
    if (pool_.held(page)) continue;
    const bool kept = i < lease.published && tree_.set_idle(page);
    if (!kept) pool_.recycle(page);
  }
  lease = {};
}

}  // namespace tessera
