#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "text/jinja/strings.h"
#include "text/streaming.h"
#include "text/unicode.h"

namespace tessera::jinja {
namespace {

using Type = Lexeme::Type;
constexpr size_t kNowhere = std::string_view::npos;

// Every line ending becomes \n, and the last is dropped.
std::string normalize_lines(std::string_view source) {
  std::string text;
  for (size_t i = 0; i < source.size(); ++i)
    if (source.substr(i, 2) != "\r\n") text += source[i] == '\r' ? '\n' : source[i];
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

bool is_ascii_digit(char c) { return c >= '0' && c <= '9'; }

class Lexer {
 public:
  explicit Lexer(std::string_view source) : rest_(source) {}

  std::vector<Lexeme> run() {
    while (!rest_.empty()) {
      text_until(next_tag(0));
      if (rest_.empty()) break;
      if (const size_t size = bare_tag_size(0, "raw"); size > 0) {
        raw(size);
      } else {
        tag();
      }
    }
    emit(Type::End, "");
    return std::move(lexemes_);
  }

 private:
  char peek(size_t offset) const { return offset < rest_.size() ? rest_[offset] : '\0'; }

  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    if (!taken.empty()) at_line_start_ = taken.back() == '\n';
    return taken;
  }

  bool accept(std::string_view text) {
    return rest_.starts_with(text) && !take(text.size()).empty();
  }

  void skip_spaces() { take(rest_.size() - strip(rest_, Ends::Left).size()); }

  void emit(Type type, std::string_view text) {
    lexemes_.push_back({type, std::string(text), line_});
  }

  size_t next_tag(size_t from) const {
    for (size_t at = from; (at = rest_.find('{', at)) != kNowhere; ++at)
      if (const char next = peek(at + 1); next == '{' || next == '%' || next == '#') return at;
    return rest_.size();
  }

  // The text before the tag at `end`, less the white space that the tag removes.
  void text_until(size_t end) {
    const bool block = end < rest_.size() && peek(end + 1) != '{';
    const char sign = peek(end + 2);
    const bool starts_line = at_line_start_;
    std::string_view text = take(end);
    if (sign == '-') {
      text = strip(text, Ends::Right);
    } else if (block && sign != '+') {
      const size_t line = text.rfind('\n') + 1;
      if ((line > 0 || starts_line) && strip(text.substr(line), Ends::Left).empty())
        text = text.substr(0, line);
    }
    if (!text.empty()) emit(Type::Text, text);
  }

  // `tag` is one just taken, or the end of one.
  void trim_after(std::string_view tag, bool trims_line) {
    const char sign = tag.size() > 2 ? tag[tag.size() - 3] : ' ';
    if (sign == '-') {
      skip_spaces();
    } else if (trims_line && sign != '+') {
      accept("\n");
    }
  }

  // The size of a block tag at that offset which holds only `name`; else zero.
  size_t bare_tag_size(size_t at, std::string_view name) const {
    std::string_view tag = rest_.substr(at);
    const auto skip = [&](std::string_view text) {
      const bool found = tag.starts_with(text);
      if (found) tag.remove_prefix(text.size());
      return found;
    };
    if (!skip("{%-") && !skip("{%+") && !skip("{%")) return 0;
    tag = strip(tag, Ends::Left);
    if (!skip(name)) return 0;
    tag = strip(tag, Ends::Left);
    return skip("-%}") || skip("+%}") || skip("%}") ? rest_.size() - at - tag.size() : 0;
  }

  void raw(size_t opening_size) {
    trim_after(take(opening_size), false);
    size_t end = next_tag(0);
    while (end < rest_.size() && bare_tag_size(end, "endraw") == 0) end = next_tag(end + 1);
    if (end == rest_.size()) fail_at(line_, "a raw block is not closed");
    text_until(end);
    trim_after(take(bare_tag_size(0, "endraw")), true);
  }

  void tag() {
    const char kind = take(2)[1];
    if (!accept("-")) accept("+");
    if (kind == '#') {
      const size_t end = rest_.find("#}");
      if (end == kNowhere) fail_at(line_, "a comment is not closed");
      return trim_after(take(end + 2), true);
    }
    emit(kind == '%' ? Type::OpenBlock : Type::OpenPrint, "");
    const std::string_view close = kind == '%' ? "%}" : "}}";
    for (open_braces_ = 0;; code()) {
      skip_spaces();
      if (rest_.empty()) fail_at(line_, "a tag is not closed");
      const size_t sign = peek(0) == '-' || peek(0) == '+' ? 1 : 0;
      if (open_braces_ == 0 && rest_.substr(sign).starts_with(close)) {
        emit(Type::Close, close);
        return trim_after(take(sign + 2), kind == '%');
      }
    }
  }

  // One lexeme inside a tag.
  void code() {
    if (peek(0) == '"' || peek(0) == '\'') return string();
    if (is_ascii_digit(peek(0))) return number();
    size_t size = 0;
    while (size < rest_.size() && is_word_character(first_character(rest_.substr(size)).code))
      size += first_character(rest_.substr(size)).size;
    if (size > 0) return emit(Type::Name, take(size));
    for (const std::string_view symbol : {"==", "!=", "<=", ">=", "//", "**"})
      if (accept(symbol)) return emit(Type::Symbol, symbol);
    if (peek(0) == '{') ++open_braces_;
    if (peek(0) == '}' && open_braces_ > 0) --open_braces_;
    emit(Type::Symbol, take(first_character(rest_).size));
  }

  size_t past_digits(size_t at) const {
    while (is_ascii_digit(peek(at)) || (peek(at) == '_' && is_ascii_digit(peek(at + 1)))) ++at;
    return at;
  }

  void number() {
    const size_t whole = past_digits(0);
    size_t end = whole;
    const bool index = lexemes_.back().type == Type::Symbol && lexemes_.back().text == ".";
    if (!index && peek(end) == '.' && is_ascii_digit(peek(end + 1))) end = past_digits(end + 1);
    if (peek(end) == 'e' || peek(end) == 'E') {
      const size_t digits = end + (peek(end + 1) == '-' || peek(end + 1) == '+' ? 2 : 1);
      if (is_ascii_digit(peek(digits))) end = past_digits(digits);
    }
    std::string text(take(end));
    std::erase(text, '_');
    emit(end == whole ? Type::Integer : Type::Float, text);
  }

  void string() {
    const std::string_view quote = take(1);
    std::string text;
    while (!accept(quote)) {
      if (rest_.empty()) fail_at(line_, "a string is not closed");
      text += accept("\\") ? escape() : take(1);
    }
    emit(Type::String, text);
  }

  // What follows a backslash, by Python's rules.
  std::string escape() {
    constexpr std::string_view kLetters = "abfnrtv\\'\"";
    constexpr std::string_view kMeanings = "\a\b\f\n\r\t\v\\'\"";
    if (const size_t i = kLetters.find(peek(0)); i != kNowhere) {
      take(1);
      return {kMeanings[i]};
    }
    if (accept("\n")) return "";
    if (accept("x")) return numbered_character(2, 16);
    if (accept("u")) return numbered_character(4, 16);
    if (accept("U")) return numbered_character(8, 16);
    size_t octal = 0;
    while (octal < 3 && peek(octal) >= '0' && peek(octal) <= '7') ++octal;
    return octal > 0 ? numbered_character(octal, 8) : "\\";
  }

  std::string numbered_character(size_t size, int base) {
    const std::string_view digits = take(size);
    uint32_t code = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), code, base).ptr;
    if (end - digits.data() != static_cast<ptrdiff_t>(size) || code > 0x10FFFF ||
        (code >= 0xD800 && code <= 0xDFFF))
      fail_at(line_, "a string has a bad escape");
    return to_utf8(code);
  }

  std::string_view rest_;
  std::vector<Lexeme> lexemes_;
  int line_ = 1;
  int open_braces_ = 0;  // Within them, }} does not close the tag.
  bool at_line_start_ = true;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source) {
  const std::string text = normalize_lines(to_valid_utf8(source));
  return Lexer(text).run();
}

void fail_at(int line, const std::string& message) {
  fail("chat template, line " + std::to_string(line) + ": " + message);
}

}  // namespace tessera::jinja
