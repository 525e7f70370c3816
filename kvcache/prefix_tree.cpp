#include "kvcache/prefix_tree.h"

#include <algorithm>
#include <compare>
#include <utility>

namespace tessera {

bool PrefixTree::Edge::operator<(const Edge& other) const {
  if (parent != other.parent) return parent < other.parent;
  if (key.salt != other.key.salt) return key.salt < other.key.salt;
  const auto order = std::lexicographical_compare_three_way(
      key.tokens.begin(), key.tokens.end(), other.key.tokens.begin(), other.key.tokens.end());
  if (std::is_neq(order)) return std::is_lt(order);
  return key.images != other.key.images ? key.images < other.key.images
                                        : key.decoded < other.key.decoded;
}

std::vector<PageId> PrefixTree::find(NodeId parent, PageKey key, bool exact) const {
  if (parent != 0) key.salt = {};
  auto edge = edges_.lower_bound({parent, key});
  if (!exact) key.decoded = static_cast<int>(key.tokens.size());
  std::vector<PageId> pages;
  for (; edge != edges_.end() && !(Edge{parent, key} < edge->first); ++edge)
    pages.push_back(edge->second->copies.front());
  return pages;
}

PageId PrefixTree::insert(PageId parent, PageKey key, const Digest& digest, PageId page) {
  const std::vector<PageId> twins = find(id_of(parent), key, true);
  if (twins.empty()) {
    const bool first = parent == kNoPage;
    const NodeId id = ++last_id_;
    const auto node =
        nodes_.insert(nodes_.end(), {.id = id,
                                     .parent = id_of(parent),
                                     .root = first ? id : root_of(parent),
                                     .tokens = {key.tokens.begin(), key.tokens.end()},
                                     .salt = std::string(first ? key.salt : ""),
                                     .images = key.images,
                                     .key = {digest, key.decoded},
                                     .recency = {.depth = first ? 0 : recency_of(parent).depth + 1},
                                     .copies = {page}});
    edges_.emplace(edge_to(*node), node);
    node_of_[page] = node;
    return kNoPage;
  }
  const PageId twin = twins.front();
  const NodeRef node = node_of_[page] = node_of_[twin];
  if (!node->idle) {
    node->copies.push_back(page);
    return kNoPage;
  }
  set_held(twin);
  return std::exchange(node->copies.front(), page);
}

void PrefixTree::erase_edge(const Node& node) {
  const auto edge = edges_.find(edge_to(node));
  // If it was hidden before, a new node may have taken its edge.
  if (edge != edges_.end() && edge->second->id == node.id) edges_.erase(edge);
}

void PrefixTree::hide(PageId page) {
  erase_edge(*node_of_[page]);
  hidden_.insert(id_of(page));
}

void PrefixTree::touch(PageId page, int64_t time) {
  int64_t& own = node_of_[page]->recency.time;
  own = std::max(own, time);
}

bool PrefixTree::set_idle(PageId page) {
  const NodeRef node = node_of_[page];
  if (node->copies.size() > 1) {
    std::erase(node->copies, page);
    return false;
  }
  node->idle = true;
  unsaved_.emplace(std::pair(node->recency, node->id), page);
  return true;
}

void PrefixTree::set_held(PageId page) {
  const NodeRef node = node_of_[page];
  node->idle = false;
  for (IdleOrder* order : {&unsaved_, &saved_}) order->erase({node->recency, node->id});
}

PageId PrefixTree::first_unsaved() const {
  return unsaved_.empty() ? kNoPage : unsaved_.begin()->second;
}

void PrefixTree::set_saved(PageId page) {
  saved_.insert(unsaved_.extract({recency_of(page), id_of(page)}));
}

PageId PrefixTree::next_victim() const {
  if (saved_.empty() || unsaved_.empty())
    return (saved_.empty() ? unsaved_ : saved_).begin()->second;
  return std::min(*saved_.begin(), *unsaved_.begin()).second;
}

void PrefixTree::evict(PageId victim) {
  set_held(victim);
  const NodeRef node = node_of_[victim];
  erase_edge(*node);
  hidden_.erase(node->id);
  nodes_.erase(node);
}

}  // namespace tessera
