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
  return std::is_eq(order) ? key.decoded < other.key.decoded : std::is_lt(order);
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

PageId PrefixTree::insert(PageId parent, PageKey key, PageId page) {
  const std::vector<PageId> twins = find(id_of(parent), key, true);
  if (twins.empty()) {
    const auto node = held_.insert(held_.end(), {++last_id_,
                                                 id_of(parent),
                                                 {key.tokens.begin(), key.tokens.end()},
                                                 std::string(parent == kNoPage ? key.salt : ""),
                                                 key.decoded,
                                                 {page}});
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

void PrefixTree::hide(PageId page) {
  const NodeRef node = node_of_[page];
  const auto edge = edges_.find(edge_to(*node));
  // If it was hidden before, a new node may have taken its edge.
  if (edge != edges_.end() && edge->second->id == node->id) edges_.erase(edge);
}

bool PrefixTree::set_idle(PageId page) {
  const NodeRef node = node_of_[page];
  if (node->copies.size() > 1) {
    std::erase(node->copies, page);
    return false;
  }
  node->idle = true;
  idle_.splice(idle_.end(), held_, node);
  return true;
}

void PrefixTree::set_held(PageId page) {
  const NodeRef node = node_of_[page];
  node->idle = false;
  held_.splice(held_.end(), idle_, node);
}

std::pair<PageId, NodeId> PrefixTree::evict() {
  const PageId page = idle_.front().copies.front();
  const NodeId node = idle_.front().id;
  hide(page);
  idle_.pop_front();
  return {page, node};
}

}  // namespace tessera
