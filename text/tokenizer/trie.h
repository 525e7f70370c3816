// Finds the tokens with which a text begins.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/tokenizer/vocabulary.h"

namespace tessera {

class Trie {
 public:
  using Entries = std::vector<std::pair<std::string_view, Token>>;

  // Of equal spellings, the highest token wins. An empty one is never found.
  explicit Trie(Entries entries);

  size_t longest() const { return longest_; }  // In bytes, and at least 1.

  // Calls visit(token, its size), from the shortest to the longest.
  template <class Visit>
  void for_prefixes(std::string_view text, Visit visit) const {
    size_t node = 0;
    for (size_t size = 1; size <= text.size(); ++size) {
      const size_t first = nodes_[node].first_child;
      const size_t child =
          std::string_view(labels_.data() + first, nodes_[node + 1].first_child - first)
              .find(text[size - 1]);
      if (child == std::string_view::npos) return;
      node = first + child;
      if (nodes_[node].token >= 0) visit(nodes_[node].token, size);
    }
  }

 private:
  struct Node {
    uint32_t first_child = 0;
    Token token = -1;
  };

  // In breadth-first order, so a node's children end where those of the next begin.
  std::vector<Node> nodes_;
  std::string labels_;  // The byte that leads to each node.
  size_t longest_ = 1;
};

// A vocabulary's spellings, but for those of its control tokens.
Trie::Entries ordinary_tokens(const Vocabulary& vocabulary);

}  // namespace tessera
