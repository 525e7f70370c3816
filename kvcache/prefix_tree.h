// The prefix cache's index: finds full pages by their token prefix, and keeps idle ones in LRU
// order.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kernels/device/types.h"
#include "kvcache/page_pool.h"

namespace tessera {

using NodeId = uint64_t;  // Never reused; the root's is 0.

// What names a page among its parent's children.
struct PageKey {
  std::span<const Token> tokens;
  std::string_view salt;
  int decoded = 0;  // How many of its last tokens decode wrote, whose bits differ from prefill's.
};

// A node is one page of tokens after its parent's. Sequences that computed it separately each have
// a copy, and the last copy to be released stays, idle. A page names its node; kNoPage names the
// root. The root's children also have a salt, so that each salt has a tree of its own.
//
// Whoever holds a node holds its parent, and releases the child first. So the node that has been
// idle longest is always a leaf.
class PrefixTree {
 public:
  explicit PrefixTree(int pages) : node_of_(pages) {}

  int idle_pages() const { return static_cast<int>(idle_.size()); }

  NodeId id_of(PageId page) const { return page == kNoPage ? 0 : node_of_[page]->id; }

  // A page of each node that has `key` after `parent`. Unless `exact`, decode may have written more
  // of it; those with the least come first.
  std::vector<PageId> find(NodeId parent, PageKey key, bool exact) const;
  // Adds a held page. Returns the idle copy that it replaces, or kNoPage.
  PageId insert(PageId parent, PageKey key, PageId page);
  // find() no longer leads to this page's node, nor to any below it.
  void hide(PageId page);

  // For a page that has lost its last holder. False if it leaves the tree, being a duplicate.
  bool set_idle(PageId page);
  void set_held(PageId page);  // For an idle page.
  // Removes the page that has been idle longest.
  std::pair<PageId, NodeId> evict();

 private:
  struct Node {
    NodeId id = 0;
    NodeId parent = 0;
    std::vector<Token> tokens;
    std::string salt;
    int decoded = 0;
    std::vector<PageId> copies;
    bool idle = false;
  };
  using NodeRef = std::list<Node>::iterator;

  // Tokens are compared, not hashed: no collision can hand out another prompt's pages.
  struct Edge {
    NodeId parent = 0;
    PageKey key;
    bool operator<(const Edge& other) const;
  };

  static Edge edge_to(const Node& node) {
    return {node.parent, {node.tokens, node.salt, node.decoded}};
  }

  std::list<Node> held_;
  std::list<Node> idle_;  // Longest idle first.
  std::map<Edge, NodeRef> edges_;
  std::vector<NodeRef> node_of_;  // Valid for the pages in the tree.
  NodeId last_id_ = 0;
};

}  // namespace tessera
