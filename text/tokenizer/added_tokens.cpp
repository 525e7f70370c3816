#include "text/tokenizer/added_tokens.h"

#include <cstdint>

#include "text/unicode.h"

namespace tessera {
namespace {

bool may_match(const AddedToken& token, const MarkedText& text, size_t begin, size_t end) {
  if (text.strongest_mark(begin, end) >= (token.control ? Mark::kClient : Mark::kLiteral))
    return false;
  if (!token.single_word) return true;
  const std::string_view before = std::string_view(text.str()).substr(0, begin);
  const std::string_view after = std::string_view(text.str()).substr(end);
  return (before.empty() || !is_word_character(last_character(before).code)) &&
         (after.empty() || !is_word_character(first_character(after).code));
}

void swallow_spaces(const AddedToken& token, std::string_view text, size_t from,
                    AddedTokenFinder::Match& match) {
  while (token.lstrip && match.begin > from) {
    const Character before = last_character(text.substr(0, match.begin));
    if (!is_white_space(before.code)) break;
    match.begin -= before.size;
  }
  while (token.rstrip && match.end < text.size()) {
    const Character after = first_character(text.substr(match.end));
    if (!is_white_space(after.code)) break;
    match.end += after.size;
  }
}

}  // namespace

void AddedTokenFinder::add(std::string_view spelling, const AddedToken& token) {
  if (spelling.empty()) return;
  size_t node = 0;
  for (const char byte : spelling) {
    node = trie_[node].next.try_emplace(byte, trie_.size()).first->second;
    if (node == trie_.size()) trie_.emplace_back();
  }
  trie_[node].token = token;
  first_bytes_.set(static_cast<uint8_t>(spelling[0]));
  has_control_ |= token.control;
}

std::optional<AddedTokenFinder::Match> AddedTokenFinder::find(const MarkedText& text,
                                                              size_t from) const {
  const std::string_view bytes = text.str();
  for (size_t begin = from; begin < bytes.size(); ++begin) {
    if (!first_bytes_[static_cast<uint8_t>(bytes[begin])]) continue;
    const AddedToken* longest = nullptr;
    Match match{};
    const Node* node = trie_.data();
    for (size_t end = begin; end < bytes.size();) {
      const auto edge = node->next.find(bytes[end++]);
      if (edge == node->next.end()) break;
      node = &trie_[edge->second];
      if (node->token && may_match(*node->token, text, begin, end)) {
        longest = &*node->token;
        match = {longest->id, begin, end};
      }
    }
    if (longest != nullptr) {
      swallow_spaces(*longest, bytes, from, match);
      return match;
    }
  }
  return std::nullopt;
}

}  // namespace tessera
