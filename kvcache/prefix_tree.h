// The prefix cache's index: finds full pages by their token prefix, and keeps idle ones in LRU
// order.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kernels/device/types.h"
#include "kvcache/block.h"
#include "kvcache/page_pool.h"

namespace tessera {

using NodeId = uint64_t;  // Never reused; the root's is 0.

// What names a page among its parent's children.
struct PageKey {
  std::span<const Token> tokens;
  std::string_view salt;
  int decoded = 0;  // How many of its last tokens decode wrote, whose bits differ from prefill's.
  Digest images{};  // Of those that it overlaps; zeros if there are none.
};

// A node is one page of tokens after its parent's. Sequences that computed it separately each have
// a copy, and the last copy to be released stays, idle. A page names its node; kNoPage names the
// root. The root's children also have a salt, so that each salt has a tree of its own.
//
// Whoever holds or touches a node does the same to its parent. So the least recent idle node is
// always a leaf.
class PrefixTree {
 public:
  explicit PrefixTree(int pages) : node_of_(pages) {}

  int idle_pages() const { return static_cast<int>(unsaved_.size() + saved_.size()); }
  int saved_pages() const { return static_cast<int>(saved_.size()); }

  NodeId id_of(PageId page) const { return page == kNoPage ? 0 : node_of_[page]->id; }
  NodeId root_of(PageId page) const { return node_of_[page]->root; }  // The first on its path.
  const NodeKey& key_of(PageId page) const { return node_of_[page]->key; }
  Recency recency_of(PageId page) const { return node_of_[page]->recency; }

  // A page of each node that has `key` after `parent`. Unless `exact`, decode may have written more
  // of it; those with the least come first.
  std::vector<PageId> find(NodeId parent, PageKey key, bool exact) const;
  // Adds a held page. Returns the idle copy that it replaces, or kNoPage.
  PageId insert(PageId parent, PageKey key, const Digest& digest, PageId page);
  // find() no longer leads to this first page of a sequence, nor to any below it.
  void hide(PageId page);
  bool is_hidden(NodeId root) const { return hidden_.contains(root); }

  void touch(PageId page, int64_t time);  // For a held page. Its time never goes back.
  // For a page that has lost its last holder. False if it leaves the tree, being a duplicate.
  bool set_idle(PageId page);
  void set_held(PageId page);  // For an idle page.

  // The least recent idle page that is not marked as saved, or kNoPage. Holding it ends the mark.
  PageId first_unsaved() const;
  void set_saved(PageId page);

  PageId next_victim() const;  // The least recent idle page, of which there must be one.
  void evict(PageId victim);

 private:
  struct Node {
    NodeId id = 0;
    NodeId parent = 0;
    NodeId root = 0;
    std::vector<Token> tokens;
    std::string salt;
    Digest images{};
    NodeKey key;
    Recency recency;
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
    return {node.parent, {node.tokens, node.salt, node.key.decoded, node.images}};
  }
  void erase_edge(const Node& node);

  using IdleOrder = std::map<std::pair<Recency, NodeId>, PageId>;

  std::list<Node> nodes_;
  IdleOrder unsaved_, saved_;
  std::set<NodeId> hidden_;
  std::map<Edge, NodeRef> edges_;
  std::vector<NodeRef> node_of_;  // Valid for the pages in the tree.
  NodeId last_id_ = 0;
};

}  // namespace tessera
