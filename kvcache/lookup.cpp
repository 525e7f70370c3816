// Lookup: how the KvCache finds a prefix hit, through the tree and then the tiers.
#include <algorithm>
#include <array>
#include <utility>

#include "kvcache/kv_cache.h"
#include "kvcache/tiers/tiers.h"

namespace tessera {

PageKey KvCache::key_at(int position, std::span<const Token> tokens, Provenance from) const {
  const int end = position + page_tokens_;
  const std::span images(std::ranges::upper_bound(from.images, position, {}, &ImageKey::end),
                         std::ranges::lower_bound(from.images, end, {}, &ImageKey::position));
  return {tokens.subspan(position, page_tokens_), from.salt,
          std::clamp(end - from.prompt_length, 0, page_tokens_),
          images.empty() ? Digest{} : sha256({bytes_of(images)})};
}

Digest KvCache::digest_after(const std::optional<NodeKey>& parent, PageKey key) const {
  if (!parent)
    return sha256(
        {bytes_of(model_), bytes_of(key.salt), {}, bytes_of(key.tokens), bytes_of(key.images)});
  const std::array decoded = {parent->decoded};
  return sha256({bytes_of(parent->digest),
                 {},
                 bytes_of(decoded),
                 bytes_of(key.tokens),
                 bytes_of(key.images)});
}

// Those that decode wrote the least of come first.
std::vector<KvCache::Child> KvCache::children(const Match& match, std::span<const Token> tokens,
                                              Provenance from, Reach reach) const {
  std::vector<Child> found;
  if (match.length + page_tokens_ > std::ssize(tokens)) return found;
  const PageKey key = key_at(match.length, tokens, from);
  const bool exact = key.decoded > 0 || !prompts_reuse_replies_;
  if (match.node)
    for (const PageId page : tree_.find(*match.node, key, exact))
      found.push_back({tree_.key_of(page), page});
  if (!tiers_) return found;

  const Digest digest =
      found.empty() ? digest_after(match.length > 0 ? std::optional(match.key) : std::nullopt, key)
                    : found.front().key.digest;
  for (const NodeKey& kept :
       tiers_->find_pages({digest, key.decoded}, exact ? key.decoded : page_tokens_, reach))
    if (std::ranges::count(found, kept, &Child::key) == 0) found.push_back({kept});
  std::ranges::sort(found, {}, &Child::key);
  return found;
}

void KvCache::advance(Hit& hit, const Child& child, Reach reach) const {
  hit.path.push_back(child.key);
  hit.matched = {hit.matched.length + page_tokens_, std::nullopt, child.key};
  const Checkpoint* checkpoint = nullptr;
  if (child.page != kNoPage) {
    hit.pages.push_back(child.page);
    hit.matched.node = tree_.id_of(child.page);
    checkpoint = checkpoints_.find(tree_.id_of(child.page));
  }
  if (!retention_.needs_checkpoints()) {
    hit.position = hit.matched.length;
  } else if (checkpoint != nullptr || tiers_have_checkpoint(hit.path, reach)) {
    hit.position = hit.matched.length;
    hit.loads_checkpoint = checkpoint == nullptr;
    hit.state_slot = checkpoint != nullptr ? checkpoint->state_slot : std::nullopt;
    if (checkpoint != nullptr && checkpoint->starts_turn) hit.turn = hit.matched.node;
  }
}

Hit KvCache::find(std::span<const Token> tokens, Provenance from) const {
  return find(tokens, from, Reach::kHost);
}

// The same tokens can lie on several paths, if one was prefilled where another was decoded.
Hit KvCache::find(std::span<const Token> tokens, Provenance from, Reach reach) const {
  const auto extent = [](const Hit& hit) { return std::pair(hit.position, hit.matched.length); };
  Hit best;
  for (std::vector<Hit> paths(1); !paths.empty();) {
    const std::vector<Child> next = children(paths.back().matched, tokens, from, reach);
    Hit hit = std::move(paths.back());
    paths.pop_back();
    for (size_t i = next.size(); i > 1; --i) advance(paths.emplace_back(hit), next[i - 1], reach);
    if (!next.empty())
      advance(paths.emplace_back(std::move(hit)), next.front(), reach);
    else if (extent(hit) > extent(best))
      best = std::move(hit);
  }
  best.path.resize(best.position / page_tokens_);
  best.pages.resize(std::min(best.pages.size(), best.path.size()));
  best.tokens = tokens;
  best.from = from;
  return best;
}

bool KvCache::has_grown(const Match& match, std::span<const Token> tokens, Provenance from) const {
  return !children(match, tokens, from, Reach::kHost).empty();
}

}  // namespace tessera
