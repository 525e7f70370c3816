#include "text/tokenizer/charsmap.h"

#include <cstring>

#include "text/streaming.h"
#include "text/tokenizer/vocabulary.h"
#include "text/unicode.h"

namespace tessera {
namespace {

constexpr uint32_t kIsLeaf = 1U << 31, kHasLeaf = 1U << 8, kIsFar = 1U << 9;
constexpr size_t kLongestReplacement = 256;  // NFKC's has 33 bytes.
// Hugging Face's `tokenizers` looks up longer graphemes only by their characters.
constexpr size_t kLongestGrapheme = 5;

uint32_t offset_of(uint32_t unit) { return (unit >> 10) << ((unit & kIsFar) != 0 ? 8 : 0); }

[[noreturn]] void refuse() { throw TokenizerError("the tokenizer's charsmap is damaged"); }

}  // namespace

Charsmap::Charsmap(std::string_view bytes) {
  uint32_t size = 0;
  if (bytes.size() < sizeof size) refuse();
  std::memcpy(&size, bytes.data(), sizeof size);
  bytes.remove_prefix(sizeof size);
  if (size == 0 || size % sizeof(uint32_t) != 0 || size > bytes.size()) refuse();
  units_.resize(size / sizeof(uint32_t));
  std::memcpy(units_.data(), bytes.data(), size);
  replacements_ = bytes.substr(size);
  if (to_valid_utf8(replacements_) != replacements_) refuse();
  for (size_t run = 0; const char byte : replacements_) {
    run = byte == 0 ? 0 : run + 1;
    if (run > kLongestReplacement) refuse();
  }
}

// By the shortest rule that the text begins with. One that leads out of the tables is no rule.
std::optional<std::string_view> Charsmap::replacement(std::string_view text) const {
  size_t node = offset_of(units_.front());
  for (const uint8_t byte : text) {
    node ^= byte;
    if (byte == 0 || node >= units_.size() || (units_[node] & (kIsLeaf | 0xFF)) != byte) break;
    const uint32_t unit = units_[node];
    node ^= offset_of(unit);
    if ((unit & kHasLeaf) == 0 || node >= units_.size()) continue;
    const size_t start = units_[node] & ~kIsLeaf;
    if (start >= replacements_.size() || is_continuation(replacements_[start])) break;
    return replacements_.c_str() + start;
  }
  return std::nullopt;
}

std::string Charsmap::apply(std::string_view text) const {
  std::string normal;
  normal.reserve(text.size());
  while (!text.empty()) {
    std::string_view grapheme = text.substr(0, first_grapheme_size(text));
    text.remove_prefix(grapheme.size());
    if (grapheme.size() <= kLongestGrapheme) {
      const std::optional<std::string_view> whole = replacement(grapheme);
      if (whole || grapheme.size() == 1) {
        normal += whole.value_or(grapheme);
        continue;
      }
    }
    while (!grapheme.empty()) {
      const std::string_view character = grapheme.substr(0, first_character(grapheme).size);
      normal += replacement(character).value_or(character);
      grapheme.remove_prefix(character.size());
    }
  }
  return normal;
}

}  // namespace tessera
