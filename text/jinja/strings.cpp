#include "text/jinja/strings.h"

#include <algorithm>
#include <charconv>

#include "text/jinja/print.h"
#include "text/unicode.h"

namespace tessera::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

// `part` is a view into `text`.
MarkedText slice_of(const MarkedText& text, std::string_view part) {
  const size_t begin = part.data() - text.str().data();
  return text.slice(begin, begin + part.size());
}

template <class Predicate>
std::string_view drop_while(std::string_view text, Ends ends, Predicate drop) {
  while (ends != Ends::Right && !text.empty() && drop(first_character(text).code))
    text.remove_prefix(first_character(text).size);
  while (ends != Ends::Left && !text.empty() && drop(last_character(text).code))
    text.remove_suffix(last_character(text).size);
  return text;
}

List split_at_spaces(const MarkedText& text, int64_t limit, Ends from) {
  List parts;
  for (std::string_view rest = strip(text.str(), from); !rest.empty(); rest = strip(rest, from)) {
    std::string_view word = rest;
    rest = drop_while(rest, from, [&](char32_t code) { return limit == 0 || !is_space(code); });
    word = word.substr(from == Ends::Left ? 0 : rest.size(), word.size() - rest.size());
    append(parts, Value(slice_of(text, word)));
    --limit;
  }
  return parts;
}

List split_at(const MarkedText& text, std::string_view separator, int64_t limit, Ends from) {
  if (separator.empty()) fail("cannot split at an empty separator");
  List parts;
  std::string_view rest = text.str();
  for (; limit != 0; --limit) {
    const size_t at = from == Ends::Left ? rest.find(separator) : rest.rfind(separator);
    if (at == kNowhere) break;
    std::string_view part = rest.substr(0, at);
    rest.remove_prefix(at + separator.size());
    if (from == Ends::Right) std::swap(part, rest);
    append(parts, Value(slice_of(text, part)));
  }
  append(parts, Value(slice_of(text, rest)));
  return parts;
}

bool breaks_line(char32_t code) {
  return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 ||
         code == 0x2028 || code == 0x2029;
}

Value format_field(std::string_view field, const Arguments& arguments, size_t& next) {
  size_t position = kNowhere;
  if (field.empty()) {
    position = next++;
  } else if (field.find_first_not_of("0123456789") == kNowhere) {
    std::from_chars(field.data(), field.data() + field.size(), position);
  }
  if (position >= arguments.positional.size() && find(arguments.named, field) == nullptr)
    fail("cannot format the field {" + std::string(field) + "}");
  return arguments.get(position, field);
}

}  // namespace

MarkedText map_characters(const MarkedText& text,
                          const std::function<std::string(char32_t)>& replacement) {
  Budget::spend(text.size() / 2);
  MarkedText out;
  for (auto [rest, mark] : text.runs()) {
    while (!rest.empty()) {
      const Character next = first_character(rest);
      out.append(replacement(next.code), mark);
      rest.remove_prefix(next.size);
    }
  }
  return out;
}

MarkedText upper(const MarkedText& text) { return map_characters(text, to_upper); }

MarkedText lower(const MarkedText& text) { return map_characters(text, to_lower); }

MarkedText capitalize(const MarkedText& text) {
  return title(text, [](char32_t) { return false; });
}

MarkedText title(const MarkedText& text, bool (*ends_word)(char32_t)) {
  bool starts_word = true;
  return map_characters(text, [&](char32_t code) {
    return std::exchange(starts_word, ends_word(code)) ? to_upper(code) : to_lower(code);
  });
}

MarkedText escape_html(const MarkedText& text) {
  return map_characters(text, [](char32_t code) -> std::string {
    switch (code) {
      case '&': return "&amp;";
      case '<': return "&lt;";
      case '>': return "&gt;";
      case '"': return "&#34;";
      case '\'': return "&#39;";
      default: return to_utf8(code);
    }
  });
}

bool is_space(char32_t code) { return is_white_space(code) || (code >= 0x1C && code <= 0x1F); }

std::string_view strip(std::string_view text, Ends ends, const Value& characters) {
  if (characters.is_absent()) return drop_while(text, ends, is_space);
  return drop_while(
      text, ends, [&](char32_t code) { return characters.str().find(to_utf8(code)) != kNowhere; });
}

MarkedText strip(const MarkedText& text, Ends ends, const Value& characters) {
  return slice_of(text, strip(text.str(), ends, characters));
}

List split(const MarkedText& text, const Value& separator, int64_t limit, Ends from) {
  limit = std::max<int64_t>(limit, -1);
  List parts = separator.is_absent() ? split_at_spaces(text, limit, from)
                                     : split_at(text, separator.str(), limit, from);
  if (from == Ends::Right) std::reverse(parts.begin(), parts.end());
  return parts;
}

List split_lines(const MarkedText& text, bool keep_ends) {
  List lines;
  for (std::string_view rest = text.str(); !rest.empty();) {
    const auto end = drop_while(rest, Ends::Left, [](char32_t code) { return !breaks_line(code); });
    const size_t line = rest.size() - end.size();
    const size_t whole = line + (end.starts_with("\r\n") ? 2 : byte_offset(end, 1));
    append(lines, Value(slice_of(text, rest.substr(0, keep_ends ? whole : line))));
    rest.remove_prefix(whole);
  }
  return lines;
}

MarkedText join(const List& items, const MarkedText& separator) {
  MarkedText out;
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) append(out, separator);
    append(out, to_text(items[i]));
  }
  return out;
}

MarkedText replace(const Value& text, const Value& old, const MarkedText& with, int64_t limit) {
  if (!old.str().empty()) return join(split(text.text(), old, limit, Ends::Left), with);
  List characters = text.items();  // The empty string is found before each, and at the end.
  characters.emplace_back("");
  MarkedText out;
  for (int64_t i = 0; i < std::ssize(characters); ++i) {
    if (limit < 0 || i < limit) append(out, with);
    append(out, characters[i].text());
  }
  return out;
}

size_t byte_offset(std::string_view text, size_t character) {
  size_t offset = 0;
  for (; character > 0 && offset < text.size(); --character)
    offset += first_character(text.substr(offset)).size;
  return offset;
}

MarkedText format_braces(const MarkedText& pattern, const Arguments& arguments) {
  const std::string_view source = pattern.str();
  MarkedText out;
  size_t done = 0;
  size_t next = 0;
  for (size_t at = 0; (at = source.find_first_of("{}", done)) != kNowhere;) {
    const bool doubled = at + 1 < source.size() && source[at + 1] == source[at];
    append(out, pattern.slice(done, doubled ? at + 1 : at));
    const size_t close = doubled ? at + 1 : source.find('}', at);
    if (close == at || close == kNowhere) fail("unmatched brace in a format string");
    if (!doubled)
      append(out, to_text(format_field(source.substr(at + 1, close - at - 1), arguments, next)));
    done = close + 1;
  }
  append(out, pattern.slice(done, source.size()));
  return out;
}

MarkedText format_percent(const MarkedText& pattern, const List& values) {
  const std::string& source = pattern.str();
  MarkedText out;
  size_t done = 0;
  size_t next = 0;
  for (size_t at = 0; (at = source.find('%', done)) != kNowhere; done = at + 2) {
    const char conversion = source[at + 1];
    append(out, pattern.slice(done, conversion == '%' ? at + 1 : at));
    if (conversion == '%') continue;
    if (next == values.size()) fail("too few values for a format string");
    const Value& value = values[next++];
    switch (conversion) {
      case 's': append(out, to_text(value)); break;
      case 'r': append(out, to_repr(value)); break;
      case 'd': append(out, to_text(Value(value.integer()))); break;
      default: fail("a format string may use only %s, %r, %d and %%");
    }
  }
  if (next < values.size()) fail("too many values for a format string");
  append(out, pattern.slice(done, source.size()));
  return out;
}

}  // namespace tessera::jinja
