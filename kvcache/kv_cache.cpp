#include "kvcache/kv_cache.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace tessera {

Hit KvCache::find(std::span<const Token> tokens) const {
  Hit hit;
  PageId page = kNoPage;
  while (hit.position + page_tokens_ <= std::ssize(tokens)) {
    page = tree_.find(page, tokens.subspan(hit.position, page_tokens_));
    if (page == kNoPage) break;
    hit.pages.push_back(page);
    hit.position += page_tokens_;
  }
  return hit;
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
  return {.pages = std::move(hit.pages), .published = hit.position / page_tokens_};
}

void KvCache::extend(Lease& lease, int length) {
  const int pages = cost(lease, length);
  if (pages > available_pages()) throw std::logic_error("the cache's pool is overdrawn");
  for (int i = 0; i < pages; ++i) {
    if (pool_.free_pages() == 0) pool_.recycle(tree_.evict());
    lease.pages.push_back(pool_.take());
  }
}

void KvCache::publish(Lease& lease, std::span<const Token> tokens) {
  for (; lease.published < std::ssize(tokens) / page_tokens_; ++lease.published) {
    const int i = lease.published;
    const PageId parent = i == 0 ? kNoPage : lease.pages[i - 1];
    const PageId spare =
        tree_.insert(parent, tokens.subspan(i * page_tokens_, page_tokens_), lease.pages[i]);
    if (spare != kNoPage) pool_.recycle(spare);
  }
}

void KvCache::distrust(const Lease& lease) {
  if (lease.published > 0) tree_.hide(lease.pages.front());
}

void KvCache::release(Lease& lease) {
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
