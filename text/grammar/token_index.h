// A vocabulary, arranged for finding every token that a grammar allows.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "text/grammar/char_set.h"
#include "text/grammar/rules.h"
#include "text/grammar/speller.h"
#include "text/tokenizer/tokenizer.h"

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

// The short tokens that are whole characters of one kind. Inside a string a grammar allows all of
// them, or all up to some length, so those masks are made ahead.
struct Slice {
  static constexpr int kLongest = 20;  // In characters.

  std::vector<Digits> characters;  // In UTF-8.
  std::array<Mask, kLongest + 1> up_to;
  std::vector<TrieNode> trie;
};

class TokenIndex {
 public:
  explicit TokenIndex(const Tokenizer& tokenizer);

  const Tokenizer& tokenizer() const { return tokenizer_; }
  // Whether a token is text that a reply may hold.
  bool is_text(Token token) const;
  // Appends the text tokens that the tokenizer makes of `text`, for as long as they keep its bytes:
  // it normalises, and replaces a part of a character. True if they keep all.
  bool spell(std::string_view text, std::vector<Token>& tokens) const;
  // The bytes that are tokens by themselves. With these a model can finish whatever it has begun.
  const ByteSet& alphabet() const { return alphabet_; }
  const std::vector<ControlToken>& control_tokens() const { return control_tokens_; }

  // Each text token is in one slice, or else among the few others.
  const std::vector<Slice>& slices() const { return slices_; }
  const std::vector<TrieNode>& others() const { return others_; }
  size_t mask_words() const { return (tokenizer_.size() + 31) / 32; }
  size_t longest_token() const { return longest_token_; }  // In bytes.

 private:
  Tokenizer tokenizer_;
  ByteSet alphabet_;
  std::vector<ControlToken> control_tokens_;
  std::vector<Slice> slices_;
  std::vector<TrieNode> others_;
  size_t longest_token_ = 0;
};

}  // namespace tessera::grammar
