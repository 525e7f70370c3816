// Rewrites a value as compact JSON while it is being written. It takes JSON, Gemma's variant of it,
// Python's keyword arguments, and the slips that have only one meaning: other quotes, bare keys,
// raw line breaks, a comma before a closing bracket, and Python's constants. A number keeps its
// spelling, and so all its digits.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "text/reply/cursor.h"
#include "text/reply/gemma_string.h"

namespace tessera::reply {

std::string escaped(std::string_view text);  // For the inside of a JSON string.
std::string_view unquoted(std::string_view text);

class StringReader {
 public:
  // Nothing unless a quote is next. `parameters` is as for GemmaString.
  static std::optional<StringReader> open(Cursor& in,
                                          const nlohmann::ordered_json* parameters = nullptr);

  std::string step(Cursor& in);  // The next piece of its text, unescaped.
  bool done() const { return done_; }

 private:
  StringReader(std::string_view closing_quote, const nlohmann::ordered_json* parameters)
      : closing_quote_(closing_quote), gemma_(parameters) {}

  bool accept_end(Cursor& in) const;
  std::string read_text(Cursor& in) const;
  std::string read_escape(Cursor& in);

  std::string_view closing_quote_;
  GemmaString gemma_;
  char inner_quote_ = 0;  // Of a string literal that is open in the text, if that is code.
  bool escapes_as_code_ = true;
  bool has_escape_ = false;
  bool has_bare_backslash_ = false;
  bool done_ = false;
};

class JsonReader {
 public:
  // `exact` if a grammar has made the text, so that quotes within a bare key are its own.
  // `parameters` is the tool's schema, if the value is a call's arguments.
  explicit JsonReader(bool exact, const nlohmann::ordered_json* parameters = nullptr)
      : exact_(exact), parameters_(parameters) {}

  // For `k=1, l="a")`, after its opening parenthesis. It gives an object without the first brace.
  static JsonReader of_keywords(bool exact);

  std::string step(Cursor& in);  // The next piece of JSON, perhaps empty. No escape is split.
  bool done() const { return next_ == Next::kSeparator && closers_.empty(); }

 private:
  enum class Next : uint8_t { kValue, kString, kFirstItem, kLaterItem, kSeparator };

  std::string begin_value(Cursor& in);
  std::string continue_string(Cursor& in);
  std::string begin_item(Cursor& in);
  std::string end_item(Cursor& in);
  std::string close();

  bool exact_;
  const nlohmann::ordered_json* parameters_;
  Next next_ = Next::kValue;
  std::string closers_;  // Of the open arrays and objects, and of keyword arguments.
  std::optional<StringReader> string_;
};

// These read all in one step.
std::string read_string(Cursor& in);
std::string read_key(Cursor& in, bool exact);  // And its colon.
std::string read_json(Cursor& in);
std::optional<std::string> repair_json(std::string_view text);  // Nothing unless it is one value.

}  // namespace tessera::reply
