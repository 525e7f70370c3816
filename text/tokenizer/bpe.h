// Byte-pair encoding of one word.
#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/flat_map.h"
#include "text/tokenizer/vocabulary.h"

namespace tessera {

// What SentencePiece writes for a space.
inline constexpr std::string_view kSpaceMark = "\u2581";

// The bytes of text that a token of this spelling stands for, unless it is an added token.
std::string spelled_bytes(std::string_view spelling, Alphabet alphabet);

class Bpe {
 public:
  // The vocabulary must outlive this. No word ever yields one of its control tokens.
  explicit Bpe(const Vocabulary& vocabulary);

  // Appends the word's tokens, in time linear for a repetitive word and O(n log n) at worst.
  // False, perhaps before the word's end, if there would be more than `most` in all.
  bool encode(std::string_view word, std::vector<Token>& tokens, size_t most) const;

  // The bytes of `text` that are sure to be part of a token; unknown ones may be dropped or fused.
  size_t covered_bytes(std::string_view text) const;
  size_t longest_token() const { return longest_token_; }  // None covers more bytes.

 private:
  static constexpr Token kNone = -1;

  struct Merge {
    int32_t rank;  // The lowest goes first.
    Token result;
  };

  Token find(std::string_view spelling) const;
  size_t seam(Token left, Token right) const;
  void add_merge(Token left, Token right, Merge merge);
  void index_merges();
  void derive_merges_from_scores();
  void append_symbols(std::string_view word, std::vector<Token>& symbols) const;
  bool encode_in_parts(std::string_view word, std::vector<Token>& tokens, size_t most) const;
  size_t fewest_tokens(std::span<const Token> symbols) const;
  void merge(std::vector<Token>& symbols, size_t first) const;

  const Vocabulary& vocabulary_;
  FlatMap<std::string_view, Token> ids_;
  FlatMap<uint64_t, Merge> merges_;  // By pair of tokens.
  std::bitset<1 << 16> seams_;       // The pairs of bytes between which some merge joins.
  std::array<Token, 256> byte_tokens_{};
  size_t longest_token_ = 1;
};

}  // namespace tessera
