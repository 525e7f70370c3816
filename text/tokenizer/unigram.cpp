#include "text/tokenizer/unigram.h"

#include <algorithm>
#include <cstdint>

#include "text/unicode.h"

namespace tessera {
namespace {

constexpr double kUnknownPenalty = 10;  // Below the lowest score.

// The best way to reach a byte of the word, and its last token.
struct Path {
  double score = 0;
  Token token = 0;
  uint32_t size = 0;  // 0: there is none yet.
};

}  // namespace

Unigram::Unigram(const Vocabulary& vocabulary)
    : trie_(ordinary_tokens(vocabulary)),
      scores_(vocabulary.scores),
      unknown_(vocabulary.unknown.value()),
      unknown_score_(std::ranges::min(scores_) - kUnknownPenalty) {}

// The Viterbi algorithm.
bool Unigram::encode(std::string_view word, std::vector<Token>& tokens, size_t most) const {
  std::vector<Path> best(word.size() + 1);
  size_t known = 0;  // Characters that are tokens by themselves, and so cannot become unknown.
  for (size_t at = 0; at < word.size();) {
    const size_t character = first_character(word.substr(at)).size;
    const auto extend = [&](Token token, size_t size, double score) {
      score += best[at].score;
      if (Path& path = best[at + size]; path.size == 0 || score > path.score)
        path = {score, token, static_cast<uint32_t>(size)};
    };
    bool is_token = false;
    trie_.for_prefixes(word.substr(at), [&](Token token, size_t size) {
      extend(token, size, scores_[token]);
      is_token |= size == character;
    });
    if (!is_token) extend(unknown_, character, unknown_score_);
    known += is_token ? 1 : 0;
    if (known > most && known / trie_.longest() > most) return false;
    at += character;
  }
  const auto first = std::ssize(tokens);
  for (size_t end = word.size(); end > 0; end -= best[end].size) {
    const bool fuses =
        best[end].token == unknown_ && std::ssize(tokens) > first && tokens.back() == unknown_;
    if (!fuses) tokens.push_back(best[end].token);
  }
  std::reverse(tokens.begin() + first, tokens.end());
  return tokens.size() <= most;
}

}  // namespace tessera
