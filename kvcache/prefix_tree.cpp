#include "kvcache/prefix_tree.h"

#include <algorithm>
#include <utility>

namespace tessera {

bool PrefixTree::Edge::operator<(const Edge& other) const {
  if (parent != other.parent) return parent < other.parent;
  if (salt != other.salt) return salt < other.salt;
  return std::ranges::lexicographical_compare(tokens, other.tokens);
}

PageId PrefixTree::find(PageId parent, std::span<const Token> tokens, std::string_view salt) const {
  const auto edge = edges_.find({id_of(parent), tokens, parent == kNoPage ? salt : ""});
  return edge == edges_.end() ? kNoPage : edge->second->copies.front();
}

bool PrefixTree::has_child(NodeId parent, std::span<const Token> tokens,
                           std::string_view salt) const {
  return edges_.contains({parent, tokens, parent == 0 ? salt : ""});
}

PageId PrefixTree::insert(PageId parent, std::span<const Token> tokens, std::string_view salt,
                          PageId page) {
  const PageId twin = find(parent, tokens, salt);
  if (twin == kNoPage) {
    const auto node = held_.insert(held_.end(), {++last_id_,
                                                 id_of(parent),
                                                 {tokens.begin(), tokens.end()},
                                                 std::string(parent == kNoPage ? salt : ""),
                                                 {page}});
    edges_.emplace(Edge{node->parent, node->tokens, node->salt}, node);
    node_of_[page] = node;
    return kNoPage;
  }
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
  const auto edge = edges_.find({node->parent, node->tokens, node->salt});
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
