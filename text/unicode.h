// Character-level helpers. All of them take valid UTF-8.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace tessera {

struct Character {
  char32_t code;
  size_t size;  // In bytes.
};

// Both need a text that is not empty.
Character first_character(std::string_view text);
Character last_character(std::string_view text);

// The bytes of what a reader sees as one character, such as a letter with its accents.
size_t first_grapheme_size(std::string_view text);
inline bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

std::string to_utf8(char32_t code);
size_t count_characters(std::string_view text);

bool is_white_space(char32_t code);     // Unicode's White_Space property.
bool is_word_character(char32_t code);  // A regular expression's \w.
bool is_letter(char32_t code);
bool is_digit(char32_t code);
bool is_printable(char32_t code);    // As Python's repr() sees it.
bool is_punctuation(char32_t code);  // With ASCII's symbols.
bool is_invisible(char32_t code);    // A control, a format character, or one for private use.

// Strings, because a character may become two.
std::string to_upper(char32_t code);
std::string to_lower(char32_t code);

std::u32string without_accents(char32_t code);  // Its NFD, less the nonspacing marks.

std::string to_nfc(std::string_view text);

}  // namespace tessera
