#include "text/grammar/token_index.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "text/streaming.h"
#include "text/unicode.h"

namespace tessera::grammar {
namespace {

using Spelling = std::pair<std::string_view, Token>;

// A token belongs to the first that has all its characters. The narrow ones are for patterns. The
// last leaves out what ends or escapes a string, what makes a tag, and what a pattern's dot
// excludes.
std::vector<CharSet> slice_characters() {
  return {{{'a', 'z'}},
          {{'A', 'Z'}, {'a', 'z'}},
          {{' ', ' '}, {'A', 'Z'}, {'a', 'z'}},
          ~CharSet{{0, 0x1F}, {'"', '"'}, {'\\', '\\'}, {'<', '<'}, {'>', '>'}, {0x2028, 0x2029}}};
}

bool is_made_of(std::string_view text, const CharSet& set) {
  while (!text.empty()) {
    const auto [code, size] = first_character(text);
    if (!set.contains(code)) return false;
    text.remove_prefix(size);
  }
  return true;
}

// `sets.size()` if it is in none.
size_t slice_of(std::string_view bytes, const std::vector<CharSet>& sets) {
  if (to_valid_utf8(bytes) != bytes || count_characters(bytes) > Slice::kLongest)
    return sets.size();
  return std::ranges::find_if(sets, [&](const CharSet& set) { return is_made_of(bytes, set); }) -
         sets.begin();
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

Slice build_slice(const CharSet& characters, std::vector<Spelling> spellings, size_t mask_words) {
  Slice slice{.characters = split_into_utf8(characters)};
  slice.up_to.fill(Mask(mask_words));
  for (const auto& [bytes, token] : spellings)
    for (size_t most = count_characters(bytes); most <= Slice::kLongest; ++most)
      set_bit(slice.up_to[most], token);
  slice.trie = build_trie(std::move(spellings));
  return slice;
}

bool is_suppressed(const Tokenizer& tokenizer, Token token) {
  return std::ranges::binary_search(tokenizer.suppressed_tokens(), token);
}

}  // namespace

TokenIndex::TokenIndex(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {
  for (Token token = 0; token < tokenizer.size(); ++token) {
    const std::string_view bytes = tokenizer_.bytes(token);
    if (bytes.size() == 1 && is_text(token)) alphabet_.set(static_cast<uint8_t>(bytes[0]));
    if (tokenizer.is_control(token) && !is_suppressed(tokenizer, token))
      control_tokens_.push_back({token, bytes});
  }

  const std::vector<CharSet> sets = slice_characters();
  std::vector<std::vector<Spelling>> groups(sets.size() + 1);
  for (Token token = 0; token < tokenizer.size(); ++token) {
    const std::string_view bytes = tokenizer_.bytes(token);
    const auto in_alphabet = [this](uint8_t byte) { return alphabet_[byte]; };
    if (!is_text(token) || !std::ranges::all_of(bytes, in_alphabet)) continue;
    longest_token_ = std::max(longest_token_, bytes.size());
    groups[slice_of(bytes, sets)].emplace_back(bytes, token);
  }
  for (size_t i = 0; i < sets.size(); ++i)
    slices_.push_back(build_slice(sets[i], std::move(groups[i]), mask_words()));
  others_ = build_trie(std::move(groups.back()));
}

bool TokenIndex::spell(std::string_view text, std::vector<Token>& tokens) const {
  if (text.empty()) return true;
  for (const Token token : tokenizer_.encode(text, {.parse_special = false, .continues = true})) {
    if (!is_text(token) || !text.starts_with(tokenizer_.bytes(token))) break;
    text.remove_prefix(tokenizer_.bytes(token).size());
    tokens.push_back(token);
  }
  return text.empty();
}

bool TokenIndex::is_text(Token token) const {
  return !tokenizer_.bytes(token).empty() && !tokenizer_.is_control(token) &&
         !tokenizer_.ends_generation(token) && !is_suppressed(tokenizer_, token);
}

}  // namespace tessera::grammar
