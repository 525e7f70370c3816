// BERT's tokenizer: each word is cut greedily into the longest tokens that it begins with.
#pragma once

#include <string_view>
#include <vector>

#include "text/tokenizer/trie.h"

namespace tessera {

class WordPiece {
 public:
  // As in GGUF, a token that begins a word is spelled with kSpaceMark first, and others lack "##".
  explicit WordPiece(const Vocabulary& vocabulary);

  // Appends the tokens of a text, which white space and punctuation divide into words. False,
  // perhaps before its end, if there would be more than `most` in all.
  bool encode(std::string_view text, std::vector<Token>& tokens, size_t most) const;

 private:
  void encode_word(std::string_view word, std::vector<Token>& tokens) const;

  Trie beginnings_, continuations_;
  Token unknown_;
  size_t longest_word_;
};

}  // namespace tessera
