#include "text/tokenizer/normalizer.h"

#include <algorithm>
#include <utility>

#include "text/unicode.h"

namespace tessera {
namespace {

// BERT's blocks of CJK ideographs.
bool is_ideograph(char32_t code) {
  constexpr std::pair<char32_t, char32_t> kBlocks[] = {
      {0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},  {0x20000, 0x2A6DF},
      {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF}, {0x2F800, 0x2FA1F}};
  return std::ranges::any_of(
      kBlocks, [&](const auto& block) { return code >= block.first && code <= block.second; });
}

bool is_noise(char32_t code) {
  return code == U'\uFFFD' || (is_invisible(code) && code != '\t' && code != '\n' && code != '\r');
}

}  // namespace

Normalizer::Normalizer(const Normalization& rules) : rules_(rules) {
  if (!rules.charsmap.empty()) charsmap_.emplace(std::exchange(rules_.charsmap, {}));
}

std::string Normalizer::apply(std::string text) const {
  if (charsmap_) text = charsmap_->apply(text);
  if (rules_.drop_controls || rules_.isolate_ideographs || rules_.strip_accents || rules_.lowercase)
    text = map_characters(text);
  if (rules_.strip_left || rules_.strip_right || rules_.collapse_spaces) text = tidy_spaces(text);
  return text;
}

std::string Normalizer::map_characters(std::string_view text) const {
  std::string mapped;
  mapped.reserve(text.size());
  while (!text.empty()) {
    const auto [code, size] = first_character(text);
    text.remove_prefix(size);
    if (code >= ' ' && code <= '~') {
      const bool lowers = rules_.lowercase && code >= 'A' && code <= 'Z';
      mapped += static_cast<char>(lowers ? code - 'A' + 'a' : code);
      continue;
    }
    if (rules_.drop_controls && is_noise(code)) continue;
    const std::string_view margin = rules_.isolate_ideographs && is_ideograph(code) ? " " : "";
    mapped += margin;
    for (const char32_t part :
         rules_.strip_accents ? without_accents(code) : std::u32string(1, code))
      mapped += rules_.lowercase ? to_lower(part) : to_utf8(part);
    mapped += margin;
  }
  return mapped;
}

std::string Normalizer::tidy_spaces(std::string_view text) const {
  while (rules_.strip_left && !text.empty() && is_white_space(first_character(text).code))
    text.remove_prefix(first_character(text).size);
  while (rules_.strip_right && !text.empty() && is_white_space(last_character(text).code))
    text.remove_suffix(last_character(text).size);
  std::string tidy;
  tidy.reserve(text.size());
  while (!text.empty()) {
    const auto [code, size] = first_character(text);
    if (code != ' ' && !(rules_.plain_spaces && is_white_space(code)))
      tidy += text.substr(0, size);
    else if (!rules_.collapse_spaces || !tidy.ends_with(' '))
      tidy += ' ';
    text.remove_prefix(size);
  }
  return tidy;
}

}  // namespace tessera
