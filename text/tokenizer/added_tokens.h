// Finds a vocabulary's added tokens in a text.
#pragma once

#include <bitset>
#include <cstddef>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "text/marked_text.h"
#include "text/tokenizer/vocabulary.h"

namespace tessera {

class AddedTokenFinder {
 public:
  struct Match {
    Token id;
    size_t begin;  // The range includes any white space that the token swallows.
    size_t end;
  };

  void add(std::string_view spelling, const AddedToken& token);
  bool has_control() const { return has_control_; }

  // The leftmost match, and the longest there, of the tokens that the marks allow.
  std::optional<Match> find(const MarkedText& text, size_t from) const;

 private:
  struct Node {
    std::map<char, size_t> next;
    std::optional<AddedToken> token;
  };

  std::vector<Node> trie_{1};
  std::bitset<256> first_bytes_;
  bool has_control_ = false;
};

}  // namespace tessera
