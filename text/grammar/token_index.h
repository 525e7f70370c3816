// A vocabulary, arranged for finding every token that a grammar allows.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "text/grammar/char_set.h"
#include "text/grammar/rules.h"
#include "text/grammar/speller.h"
#include "text/tokenizer.h"

namespace tessera::grammar {

using Mask = std::vector<uint32_t>;

inline void set_bit(std::span<uint32_t> mask, Token token) { mask[token / 32] |= 1U << token % 32; }

// In depth-first order, so that a walk is one loop, which skips what starts with a refused prefix.
struct TrieNode {
  static constexpr Token kNoToken = -1;

  uint32_t depth : 24;  // The bytes before this one.
  uint32_t byte : 8;
  uint32_t after;  // The index past its descendants.
  Token token;
};

// Nearly all tokens are plain: a few whole characters, none of which ends or escapes a string.
// Inside a string a grammar allows them all, so their masks are made ahead and only the others are
// tried one by one.
class TokenIndex {
 public:
  static constexpr int kLongestPlain = 20;  // In characters.

  explicit TokenIndex(const Tokenizer& tokenizer);

  const Tokenizer& tokenizer() const { return tokenizer_; }
  // Whether a token is text that a reply may hold.
  bool is_text(Token token) const;
  // The bytes that are tokens by themselves. With these a model can finish whatever it has begun.
  const ByteSet& alphabet() const { return alphabet_; }
  const std::vector<ControlToken>& control_tokens() const { return control_tokens_; }

  // The characters of plain tokens, in UTF-8.
  const std::vector<Digits>& plain_characters() const { return plain_characters_; }
  const Mask& plain_up_to(int characters) const { return plain_masks_[characters]; }
  const std::vector<TrieNode>& plain_trie() const { return plain_trie_; }
  const std::vector<TrieNode>& other_trie() const { return other_trie_; }
  size_t longest_token() const { return longest_token_; }  // In bytes.

 private:
  Tokenizer tokenizer_;
  ByteSet alphabet_;
  std::vector<ControlToken> control_tokens_;
  std::vector<Digits> plain_characters_;
  std::array<Mask, kLongestPlain + 1> plain_masks_;
  std::vector<TrieNode> plain_trie_, other_trie_;
  size_t longest_token_ = 0;
};

}  // namespace tessera::grammar
