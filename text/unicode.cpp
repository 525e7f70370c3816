#include "text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdint>
#include <map>
#include <vector>

namespace tessera {
namespace {

bool is_ascii(char byte) { return (byte & 0x80) == 0; }

bool in_categories(char32_t code, utf8proc_category_t first, utf8proc_category_t last) {
  const auto category = utf8proc_category(static_cast<int32_t>(code));
  return category >= first && category <= last;
}

int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

// utf8proc would do this too, but in time quadratic in a run of marks.
void sort_combining_marks(std::vector<int32_t>& codes) {
  const auto is_mark = [](int32_t code) { return combining_class(code) != 0; };
  for (auto end = codes.begin(); end != codes.end();) {
    const auto begin = std::find_if(end, codes.end(), is_mark);
    end = std::find_if_not(begin, codes.end(), is_mark);
    if (end - begin < 2) continue;
    std::multimap<int, int32_t> by_class;  // Marks of one class keep their order.
    for (auto mark = begin; mark != end; ++mark) by_class.emplace(combining_class(*mark), *mark);
    std::transform(by_class.begin(), by_class.end(), begin,
                   [](auto entry) { return entry.second; });
  }
}

constexpr auto kCanonical = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);

std::u32string decompose(char32_t code) {
  std::array<int32_t, 4> parts{};  // No canonical decomposition is longer.
  const auto count = utf8proc_decompose_char(static_cast<int32_t>(code), parts.data(), parts.size(),
                                             kCanonical, nullptr);
  return {parts.begin(), parts.begin() + count};
}

}  // namespace

Character first_character(std::string_view text) {
  if (!text.empty() && is_ascii(text[0])) return {static_cast<char32_t>(text[0]), 1};
  int32_t code = 0;
  const auto size = utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()),
                                     static_cast<utf8proc_ssize_t>(text.size()), &code);
  if (size <= 0) return {U'\uFFFD', 1};
  return {static_cast<char32_t>(code), static_cast<size_t>(size)};
}

Character last_character(std::string_view text) {
  size_t begin = text.size() - 1;
  while (begin > 0 && is_continuation(text[begin])) --begin;
  return first_character(text.substr(begin));
}

size_t first_grapheme_size(std::string_view text) {
  if (text.size() == 1 || (is_ascii(text[0]) && is_ascii(text[1])))
    return text.starts_with("\r\n") ? 2 : 1;
  auto [last, size] = first_character(text);
  for (int32_t state = 0; size < text.size();) {
    const Character next = first_character(text.substr(size));
    if (utf8proc_grapheme_break_stateful(static_cast<int32_t>(last),
                                         static_cast<int32_t>(next.code), &state))
      break;
    last = next.code;
    size += next.size;
  }
  return size;
}

std::string to_utf8(char32_t code) {
  std::array<uint8_t, 4> bytes{};
  const auto size = utf8proc_encode_char(static_cast<int32_t>(code), bytes.data());
  return {bytes.begin(), bytes.begin() + size};
}

size_t count_characters(std::string_view text) {
  return text.size() - std::count_if(text.begin(), text.end(), is_continuation);
}

bool is_white_space(char32_t code) {
  if (code < 0xA0) return code == ' ' || (code >= '\t' && code <= '\r') || code == 0x85;
  return in_categories(code, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_word_character(char32_t code) {
  const bool joiner = code == 0x200C || code == 0x200D;
  return in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
         in_categories(code, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PC) || joiner;
}

bool is_letter(char32_t code) {
  return in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

bool is_digit(char32_t code) {
  return in_categories(code, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_ND);
}

bool is_printable(char32_t code) {
  return code == ' ' || in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

bool is_punctuation(char32_t code) {
  if (code >= 0x80) return in_categories(code, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PO);
  return std::ispunct(static_cast<int>(code)) != 0;
}

bool is_invisible(char32_t code) {
  return in_categories(code, UTF8PROC_CATEGORY_CC, UTF8PROC_CATEGORY_CO);
}

std::string to_upper(char32_t code) {
  return code == U'ß' ? "SS" : to_utf8(utf8proc_toupper(static_cast<int32_t>(code)));
}

std::string to_lower(char32_t code) {
  return code == U'İ' ? "i\u0307" : to_utf8(utf8proc_tolower(static_cast<int32_t>(code)));
}

std::u32string without_accents(char32_t code) {
  std::u32string parts = decompose(code);
  std::erase_if(parts, [](char32_t part) {
    return in_categories(part, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_MN);
  });
  return parts;
}

std::string to_nfc(std::string_view text) {
  // Below U+0300, whose first byte this is, nothing changes.
  if (std::all_of(text.begin(), text.end(), [](uint8_t byte) { return byte < 0xCC; }))
    return std::string(text);

  std::vector<int32_t> codes;
  while (!text.empty()) {
    const Character next = first_character(text);
    const std::u32string parts = decompose(next.code);
    codes.insert(codes.end(), parts.begin(), parts.end());
    text.remove_prefix(next.size);
  }
  sort_combining_marks(codes);
  codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), kCanonical));

  std::string composed;
  for (const int32_t code : codes) composed += to_utf8(code);
  return composed;
}

}  // namespace tessera
