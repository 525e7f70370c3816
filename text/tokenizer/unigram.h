// SentencePiece's unigram model: of all ways to cut a word into tokens, the most probable.
#pragma once

#include <string_view>
#include <vector>

#include "text/tokenizer/trie.h"

namespace tessera {

class Unigram {
 public:
  explicit Unigram(const Vocabulary& vocabulary);

  // Appends the word's tokens. False, perhaps before its end, if there would be more than `most`
  // in all.
  bool encode(std::string_view word, std::vector<Token>& tokens, size_t most) const;

 private:
  Trie trie_;
  std::vector<float> scores_;  // Log probabilities.
  Token unknown_;
  double unknown_score_;
};

}  // namespace tessera
