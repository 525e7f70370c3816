// Python's string operations, on marked text.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "text/jinja/value.h"

namespace tessera::jinja {

enum class Ends : uint8_t { Left, Right, Both };

// Each replacement is marked if its character was.
MarkedText map_characters(const MarkedText& text,
                          const std::function<std::string(char32_t)>& replacement);

MarkedText upper(const MarkedText& text);
MarkedText lower(const MarkedText& text);
MarkedText capitalize(const MarkedText& text);
// Upper case at the start and after each character that `ends_word`, and lower case elsewhere.
MarkedText title(const MarkedText& text, bool (*ends_word)(char32_t));
MarkedText escape_html(const MarkedText& text);

bool is_space(char32_t code);
// The view without those characters at its ends; white space, if `characters` is absent.
std::string_view strip(std::string_view text, Ends ends, const Value& characters = {});
MarkedText strip(const MarkedText& text, Ends ends, const Value& characters);

// At most `limit` cuts, made from that end; any number if it is negative. Without a separator,
// cuts are at runs of white space.
List split(const MarkedText& text, const Value& separator, int64_t limit, Ends from);
List split_lines(const MarkedText& text, bool keep_ends);
MarkedText join(const List& items, const MarkedText& separator);
MarkedText replace(const Value& text, const Value& old, const MarkedText& with, int64_t limit);

// Where a character starts, or the text's size if it has too few.
size_t byte_offset(std::string_view text, size_t character);

MarkedText format_braces(const MarkedText& pattern, const Arguments& arguments);  // str.format
MarkedText format_percent(const MarkedText& pattern, const List& values);         // str % values

}  // namespace tessera::jinja
