#include "text/jinja/print.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <map>

#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace tessera::jinja {
namespace {

std::string float_repr(double value) {
  const double size = std::abs(value);
  const bool fixed = size == 0 || (size >= 1e-4 && size < 1e16);
  std::array<char, 32> digits{};
  const auto format = fixed ? std::chars_format::fixed : std::chars_format::scientific;
  const std::string text(digits.data(),
                         std::to_chars(digits.data(), &digits.back(), value, format).ptr);
  return fixed && text.find('.') == std::string::npos ? text + ".0" : text;
}

std::string hex_escape(char letter, int digits, char32_t code) {
  std::string escape{'\\', letter};
  while (digits-- > 0) escape += "0123456789abcdef"[(code >> (4 * digits)) & 15];
  return escape;
}

// The escapes that Python and JSON share; empty for any other character.
std::string short_escape(char32_t code, char32_t quote) {
  if (code == quote || code == '\\') return {'\\', static_cast<char>(code)};
  if (code == '\n') return "\\n";
  if (code == '\r') return "\\r";
  return code == '\t' ? "\\t" : "";
}

std::string python_escape(char32_t code, char quote) {
  if (std::string escape = short_escape(code, quote); !escape.empty()) return escape;
  if (is_printable(code)) return to_utf8(code);
  if (code < 0x100) return hex_escape('x', 2, code);
  return code < 0x10000 ? hex_escape('u', 4, code) : hex_escape('U', 8, code);
}

std::string json_escape(char32_t code, bool ensure_ascii) {
  if (std::string escape = short_escape(code, '"'); !escape.empty()) return escape;
  if (code == '\b') return "\\b";
  if (code == '\f') return "\\f";
  if (code >= ' ' && (code <= '~' || !ensure_ascii)) return to_utf8(code);
  if (code < 0x10000) return hex_escape('u', 4, code);
  code -= 0x10000;
  return hex_escape('u', 4, 0xD800 + (code >> 10)) + hex_escape('u', 4, 0xDC00 + (code & 0x3FF));
}

void write_repr(const Value& value, MarkedText& out);

void write_string_repr(const MarkedText& text, MarkedText& out) {
  const auto has = [&](char c) { return text.str().find(c) != std::string::npos; };
  const char quote = has('\'') && !has('"') ? '"' : '\'';
  out.append(std::string(1, quote));
  append(out, map_characters(text, [&](char32_t code) { return python_escape(code, quote); }));
  out.append(std::string(1, quote));
}

void write_list_repr(const Value& list, MarkedText& out) {
  const bool tuple = list.flavor() == Flavor::Tuple;
  out.append(tuple ? "(" : "[");
  const char* separator = "";
  for (const Value& item : list.list()) {
    out.append(std::exchange(separator, ", "));
    write_repr(item, out);
  }
  if (tuple && list.length() == 1) out.append(",");
  out.append(tuple ? ")" : "]");
}

void write_dict_repr(const Dict& dict, MarkedText& out) {
  out.append("{");
  const char* separator = "";
  for (const auto& [key, item] : dict) {
    out.append(std::exchange(separator, ", "));
    write_repr(key, out);
    out.append(": ");
    write_repr(item, out);
  }
  out.append("}");
}

void write_repr(const Value& value, MarkedText& out) {
  const auto write = [&](std::string text) { append(out, MarkedText(std::move(text))); };
  Budget::spend(1);
  if (const std::string* digits = value.long_digits()) return write(*digits);
  switch (value.kind()) {
    case Kind::Undefined: return write("Undefined");
    case Kind::None: return write("None");
    case Kind::Bool: return write(value.truthy() ? "True" : "False");
    case Kind::Int: return write(std::to_string(value.integer()));
    case Kind::Float: return write(float_repr(value.number()));
    case Kind::String: return write_string_repr(value.text(), out);
    case Kind::List: return write_list_repr(value, out);
    case Kind::Dict: return write_dict_repr(value.dict(), out);
    case Kind::Object: return write("<object>");
  }
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, MarkedText& out) : style_(style), out_(out) {}

  void write(const Value& value) {
    Budget::spend(1);
    switch (value.kind()) {
      case Kind::String: return write_string(value.text());
      case Kind::List: return write_all("[", value.list(), "]");
      case Kind::Dict: return write_dict(value.dict());
      default: return append(out_, scalar(value));
    }
  }

 private:
  static MarkedText scalar(const Value& value) {
    if (value.is(Kind::None)) return MarkedText("null");
    if (value.is(Kind::Bool)) return MarkedText(value.truthy() ? "true" : "false");
    if (!value.is_number()) value.reject("a value that JSON can hold");
    if (std::isnan(value.number())) return MarkedText("NaN");
    if (std::isinf(value.number()))
      return MarkedText(value.number() < 0 ? "-Infinity" : "Infinity");
    return to_repr(value);
  }

  void write_string(const MarkedText& text) {
    out_.append("\"");
    append(out_, map_characters(
                     text, [&](char32_t code) { return json_escape(code, style_.ensure_ascii); }));
    out_.append("\"");
  }

  void write_dict(const Dict& dict) {
    if (!style_.sort_keys) return write_all("{", dict, "}");
    const std::map<Value, Value> sorted(dict.begin(), dict.end());
    write_all("{", Dict(sorted.begin(), sorted.end()), "}");
  }

  void write(const Dict::value_type& entry) {
    write_string(entry.first.is(Kind::String) ? entry.first.text() : scalar(entry.first));
    append(out_, style_.key_separator);
    write(entry.second);
  }

  template <class Items>
  void write_all(std::string_view open, const Items& items, std::string_view close) {
    out_.append(open);
    ++level_;
    for (size_t i = 0; i < items.size(); ++i) {
      if (i > 0) append(out_, style_.item_separator);
      break_line();
      write(items[i]);
    }
    --level_;
    if (!items.empty()) break_line();
    out_.append(close);
  }

  void break_line() {
    if (!style_.indent) return;
    out_.append("\n");
    for (int i = 0; i < level_; ++i) append(out_, *style_.indent);
  }

  const JsonStyle& style_;
  MarkedText& out_;
  int level_ = 0;
};

}  // namespace

MarkedText to_text(const Value& value) {
  if (value.is(Kind::Undefined)) return {};
  return value.is(Kind::String) ? value.text() : to_repr(value);
}

MarkedText to_repr(const Value& value) {
  MarkedText out;
  write_repr(value, out);
  return out;
}

MarkedText to_json(const Value& value, const JsonStyle& style) {
  MarkedText out;
  JsonWriter(style, out).write(value);
  return out;
}

}  // namespace tessera::jinja
