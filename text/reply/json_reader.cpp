#include "text/reply/json_reader.h"

#include <cctype>
#include <nlohmann/json.hpp>
#include <utility>

#include "text/reply/syntax.h"

namespace tessera::reply {
namespace {

using Json = nlohmann::ordered_json;
using namespace std::string_view_literals;

constexpr size_t kMaxDepth = 48;  // Less than a request's limit: a call comes back in the next one.

constexpr std::pair<std::string_view, std::string_view> kQuotes[] = {
    {"\"", "\""}, {kGemmaQuote, kGemmaQuote}, {"'", "'"}, {"“", "”"}};

// The four digits of a \u escape.
std::optional<std::string> accept_code_unit(Cursor& in) {
  Cursor ahead = in;
  if (!ahead.accept_here("\\u")) return std::nullopt;
  std::string digits;
  while (digits.size() < 4) {
    if (std::isxdigit(static_cast<unsigned char>(ahead.peek())) == 0) return std::nullopt;
    digits += ahead.take();
  }
  in = ahead;
  return digits;
}

// Half of a surrogate pair becomes U+FFFD.
std::optional<std::string> accept_unicode_escape(Cursor& in) {
  const std::optional<std::string> first = accept_code_unit(in);
  if (!first) return std::nullopt;
  Json text = Json::parse("\"\\u" + *first + '"', nullptr, /*allow_exceptions=*/false);
  if (text.is_string()) return text.get<std::string>();
  Cursor ahead = in;
  if (const std::optional<std::string> second = accept_code_unit(ahead))
    text = Json::parse("\"\\u" + *first + "\\u" + *second + '"', nullptr, false);
  if (!text.is_string()) return "\uFFFD";
  in = ahead;
  return text.get<std::string>();
}

// After a backslash: whether a regular expression would have it, as in "\d+" or "\.".
bool is_regex_escape(Cursor in) {
  const auto c = static_cast<unsigned char>(in.take());
  if (std::ispunct(c) != 0) return true;
  return "dswDSW"sv.find(static_cast<char>(c)) != std::string_view::npos &&
         std::isalnum(static_cast<unsigned char>(in.peek())) == 0;
}

// Templates print the scalars of earlier calls as Python does, and models follow them.
std::string read_scalar(Cursor& in) {
  in.skip_space();
  const std::string_view word = in.word(" \t\r\n,])}<\"\0"sv);
  if (word == "True") return "true";
  if (word == "False") return "false";
  if (word == "None") return "null";
  require(Json::accept(word) && std::isgraph(static_cast<unsigned char>(word.front())) != 0);
  return std::string(word);
}

// And its equals sign.
std::string_view read_keyword(Cursor& in, bool exact) {
  in.skip_space();
  const std::string_view word = in.word("= \t\r\n(),<{");
  require(!word.empty());
  in.expect("=");
  return exact ? word : unquoted(word);
}

}  // namespace

std::string escaped(std::string_view text) {
  std::string json;
  for (const char c : text) {
    if (c == '"' || c == '\\' || static_cast<unsigned char>(c) < ' ') {
      const std::string quoted = Json(std::string(1, c)).dump();
      json.append(quoted, 1, quoted.size() - 2);
    } else {
      json += c;
    }
  }
  return json;
}

std::string_view unquoted(std::string_view text) {
  for (const auto& [open, close] : kQuotes)
    if (text.starts_with(open) && text.substr(open.size()).ends_with(close))
      return text.substr(open.size(), text.size() - open.size() - close.size());
  return text;
}

std::optional<StringReader> StringReader::open(Cursor& in, const Json* parameters) {
  for (const auto& [open, close] : kQuotes)
    if (in.accept(open)) return StringReader(close, parameters);
  return std::nullopt;
}

std::string StringReader::step(Cursor& in) {
  const bool gemma = closing_quote_ == kGemmaQuote;
  done_ = gemma ? gemma_.accept_end(in) : accept_end(in);
  if (done_) return {};
  if (gemma) return gemma_.read_text(in);
  std::string text = in.peek() == '\\' ? read_escape(in) : read_text(in);
  for (const char c : text) {
    if (c == inner_quote_)
      inner_quote_ = 0;
    else if (inner_quote_ == 0 && (c == '"' || c == '\''))
      inner_quote_ = c;
  }
  return text;
}

// A single quote that a letter follows is an apostrophe. LFM2's template does not escape those.
bool StringReader::accept_end(Cursor& in) const {
  Cursor after = in;
  if (!after.accept_here(closing_quote_)) return false;
  if (closing_quote_ == "'" && !after.at_end() &&
      std::isalpha(static_cast<unsigned char>(after.peek())) != 0)
    return false;
  in = after;
  return true;
}

std::string StringReader::read_text(Cursor& in) const {
  std::string text(1, in.take());
  return text += in.take_run(std::string{'\\', closing_quote_.front()});
}

// A backslash that escapes nothing, as in "\d+", is the text's own. Then another that does, as in
// "C:\dir\new", could mean either. Only code is clear: it has its line breaks and tabs outside its
// string literals, and its regular expressions inside them.
std::string StringReader::read_escape(Cursor& in) {
  constexpr std::string_view kLetters = "bfnrt\\";
  constexpr std::string_view kMeanings = "\b\f\n\r\t\\";
  std::optional<std::string> text = accept_unicode_escape(in);
  if (!text) {
    in.take();
    if ("\"'/"sv.find(in.peek()) != std::string_view::npos) return {in.take()};
    if (kLetters.find(in.peek()) != std::string_view::npos)
      text = std::string{kMeanings[kLetters.find(in.take())]};
  }
  const bool as_code =
      inner_quote_ == 0 ? text == "\n" || text == "\t" : !text && is_regex_escape(in);
  escapes_as_code_ = escapes_as_code_ && as_code;
  (text ? has_escape_ : has_bare_backslash_) = true;
  require(!has_escape_ || !has_bare_backslash_ || escapes_as_code_);
  return text.value_or("\\");
}

JsonReader JsonReader::of_keywords(bool exact) {
  JsonReader reader(exact);
  reader.closers_ = ")";
  reader.next_ = Next::kFirstItem;
  return reader;
}

std::string JsonReader::step(Cursor& in) {
  switch (next_) {
    case Next::kValue: return begin_value(in);
    case Next::kString: return continue_string(in);
    case Next::kFirstItem:
    case Next::kLaterItem: return begin_item(in);
    case Next::kSeparator: break;
  }
  return end_item(in);
}

std::string JsonReader::begin_value(Cursor& in) {
  string_ = StringReader::open(in, exact_ ? nullptr : parameters_);
  if (string_) {
    next_ = Next::kString;
    return "\"";
  }
  if (const bool object = in.accept("{"); object || in.accept("[")) {
    require(closers_.size() < kMaxDepth);
    closers_ += object ? '}' : ']';
    next_ = Next::kFirstItem;
    return object ? "{" : "[";
  }
  std::string scalar = read_scalar(in);
  next_ = Next::kSeparator;
  return scalar;
}

std::string JsonReader::continue_string(Cursor& in) {
  StringReader& string = string_.value();
  const std::string text = string.step(in);
  if (!string.done()) return escaped(text);
  next_ = Next::kSeparator;
  return "\"";
}

std::string JsonReader::begin_item(Cursor& in) {
  if (in.accept({&closers_.back(), 1})) return close();
  std::string json = next_ == Next::kLaterItem ? "," : "";
  if (closers_.back() == '}') json += '"' + escaped(read_key(in, exact_)) + "\":";
  if (closers_.back() == ')') json += '"' + escaped(read_keyword(in, exact_)) + "\":";
  next_ = Next::kValue;
  return json;
}

std::string JsonReader::end_item(Cursor& in) {
  if (in.accept({&closers_.back(), 1})) return close();
  in.expect(",");
  next_ = Next::kLaterItem;
  return {};
}

std::string JsonReader::close() {
  const char closer = closers_.back();
  closers_.pop_back();
  next_ = Next::kSeparator;
  return {closer == ')' ? '}' : closer};
}

std::string read_string(Cursor& in) {
  std::optional<StringReader> reader = StringReader::open(in);
  if (!reader) throw Malformed();
  std::string text;
  while (!reader->done()) text += reader->step(in);
  return text;
}

std::string read_key(Cursor& in, bool exact) {
  std::string key;
  if (in.sees("\"") || in.sees(kGemmaQuote)) {
    key = read_string(in);
  } else {
    in.skip_space();
    const std::string_view word = trim_end(in.word(":\n<{},\""));
    require(!word.empty());
    key = exact ? word : unquoted(word);
  }
  in.expect(":");
  return key;
}

std::string read_json(Cursor& in) {
  JsonReader reader(/*exact=*/false);
  std::string json;
  while (!reader.done()) json += reader.step(in);
  return json;
}

std::optional<std::string> repair_json(std::string_view text) {
  try {
    Cursor in(text, /*whole=*/true);
    std::string json = read_json(in);
    require(in.only_space_is_left());
    return json;
  } catch (const Malformed&) {
    return std::nullopt;
  }
}

}  // namespace tessera::reply
