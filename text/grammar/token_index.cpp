#include "text/grammar/token_index.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "text/streaming.h"
#include "text/unicode.h"

namespace tessera::grammar {
namespace {

using Spelling = std::pair<std::string_view, Token>;

// Angle brackets make up the tags that end raw text, and a pattern's dot excludes U+2028 and
// U+2029.
const CharSet& plain_set() {
  static const CharSet set =
      ~CharSet{{0, 0x1F}, {'"', '"'}, {'\\', '\\'}, {'<', '<'}, {'>', '>'}, {0x2028, 0x2029}};
  return set;
}

// In characters; 0 for a token that is not plain.
int plain_length(std::string_view bytes) {
  if (to_valid_utf8(bytes) != bytes) return 0;
  int length = 0;
  for (; !bytes.empty(); ++length) {
    const auto [code, size] = first_character(bytes);
    if (!plain_set().contains(code) || length == TokenIndex::kLongestPlain) return 0;
    bytes.remove_prefix(size);
  }
  return length;
}

std::vector<TrieNode> build_trie(std::vector<Spelling> spellings) {
  std::sort(spellings.begin(), spellings.end());
  std::vector<TrieNode> trie;
  std::vector<size_t> path;
  const auto climb_to = [&](size_t depth) {
    for (; path.size() > depth; path.pop_back()) trie[path.back()].after = trie.size();
  };
  std::string_view previous;
  for (const auto& [bytes, token] : spellings) {
    const size_t shared = std::ranges::mismatch(bytes, previous).in1 - bytes.begin();
    climb_to(std::min(shared, bytes.size() - 1));  // Two tokens of one spelling get a node each.
    while (path.size() < bytes.size()) {
      trie.push_back({.depth = static_cast<uint32_t>(path.size()),
                      .byte = static_cast<uint8_t>(bytes[path.size()]),
                      .token = TrieNode::kNoToken});
      path.push_back(trie.size() - 1);
    }
    trie.back().token = token;
    previous = bytes;
  }
  climb_to(0);
  return trie;
}

bool is_suppressed(const Tokenizer& tokenizer, Token token) {
  return std::ranges::binary_search(tokenizer.suppressed_tokens(), token);
}

}  // namespace

TokenIndex::TokenIndex(const Tokenizer& tokenizer)
    : tokenizer_(tokenizer), plain_characters_(split_into_utf8(plain_set())) {
  for (Token token = 0; token < tokenizer.size(); ++token) {
    const std::string_view bytes = tokenizer_.bytes(token);
    if (bytes.size() == 1 && is_text(token)) alphabet_.set(static_cast<uint8_t>(bytes[0]));
    if (tokenizer.is_control(token) && !is_suppressed(tokenizer, token))
      control_tokens_.push_back({token, bytes});
  }

  plain_masks_.fill(Mask((tokenizer.size() + 31) / 32));
  std::vector<Spelling> plain, others;
  for (Token token = 0; token < tokenizer.size(); ++token) {
    const std::string_view bytes = tokenizer_.bytes(token);
    const auto in_alphabet = [this](uint8_t byte) { return alphabet_[byte]; };
    if (!is_text(token) || !std::ranges::all_of(bytes, in_alphabet)) continue;
    longest_token_ = std::max(longest_token_, bytes.size());
    const int length = plain_length(bytes);
    (length > 0 ? plain : others).emplace_back(bytes, token);
    for (int most = length; length > 0 && most <= kLongestPlain; ++most)
      set_bit(plain_masks_[most], token);
  }
  plain_trie_ = build_trie(std::move(plain));
  other_trie_ = build_trie(std::move(others));
}

bool TokenIndex::is_text(Token token) const {
  return !tokenizer_.bytes(token).empty() && !tokenizer_.is_control(token) &&
         !tokenizer_.ends_generation(token) && !is_suppressed(tokenizer_, token);
}

}  // namespace tessera::grammar
