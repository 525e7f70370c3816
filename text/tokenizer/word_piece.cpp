#include "text/tokenizer/word_piece.h"

#include "text/tokenizer/bpe.h"
#include "text/unicode.h"

namespace tessera {
namespace {

Trie::Entries pieces(const Vocabulary& vocabulary, bool begin_words) {
  Trie::Entries entries;
  for (const auto& [spelling, id] : ordinary_tokens(vocabulary))
    if (spelling.starts_with(kSpaceMark) == begin_words)
      entries.emplace_back(spelling.substr(begin_words ? kSpaceMark.size() : 0), id);
  return entries;
}

}  // namespace

WordPiece::WordPiece(const Vocabulary& vocabulary)
    : beginnings_(pieces(vocabulary, true)),
      continuations_(pieces(vocabulary, false)),
      unknown_(vocabulary.unknown.value()),
      longest_word_(vocabulary.longest_word) {}

bool WordPiece::encode(std::string_view text, std::vector<Token>& tokens, size_t most) const {
  size_t begin = 0;
  for (size_t at = 0; at < text.size();) {
    const auto [code, size] = first_character(text.substr(at));
    if (const bool space = is_white_space(code); space || is_punctuation(code)) {
      encode_word(text.substr(begin, at - begin), tokens);
      if (!space) encode_word(text.substr(at, size), tokens);
      if (tokens.size() > most) return false;
      begin = at + size;
    }
    at += size;
  }
  encode_word(text.substr(begin), tokens);
  return tokens.size() <= most;
}

// A word with any part that has no token is unknown as a whole.
void WordPiece::encode_word(std::string_view word, std::vector<Token>& tokens) const {
  if (word.size() > longest_word_ && count_characters(word) > longest_word_)
    return tokens.push_back(unknown_);
  const size_t before = tokens.size();
  for (const Trie* trie = &beginnings_; !word.empty(); trie = &continuations_) {
    Token longest = unknown_;
    size_t covered = 0;
    trie->for_prefixes(word, [&](Token token, size_t size) {
      longest = token;
      covered = size;
    });
    if (covered == 0) tokens.resize(before);
    tokens.push_back(longest);
    word.remove_prefix(covered == 0 ? word.size() : covered);
  }
}

}  // namespace tessera
