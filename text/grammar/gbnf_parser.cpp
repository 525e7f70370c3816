#include "text/grammar/gbnf_parser.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <utility>

#include "text/grammar/rules.h"
#include "text/unicode.h"

namespace tessera::grammar {
namespace {

using Kind = Expression::Kind;

constexpr size_t kMaxSourceBytes = size_t{1} << 20;
constexpr int kMaxNesting = 64;

bool is_name_character(char c) {
  return std::isalnum(static_cast<uint8_t>(c)) != 0 || c == '-' || c == '_';
}

class Parser {
 public:
  explicit Parser(std::string_view source) : source_(source), rest_(source) {}

  Productions productions() {
    Productions all;
    take("\xEF\xBB\xBF");
    for (skip(); !rest_.empty(); skip()) {
      const std::string defined = name();
      if (defined.empty()) fail("expected the name of a rule");
      skip();
      expect("::=");
      all[defined] = choice(0);
    }
    return all;
  }

 private:
  [[noreturn]] void fail(std::string_view fault) const {
    const std::string_view before = source_.substr(0, source_.size() - rest_.size());
    throw GrammarError(fmt::format("line {}: {}", 1 + std::ranges::count(before, '\n'), fault));
  }

  bool take(std::string_view text) {
    const bool found = rest_.starts_with(text);
    if (found) rest_.remove_prefix(text.size());
    return found;
  }

  void expect(std::string_view text) {
    if (!take(text)) fail(fmt::format("expected {}", text));
  }

  std::string take_up_to(size_t end) {
    std::string taken(rest_.substr(0, end));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  void skip() {
    for (;;) {
      take_up_to(rest_.find_first_not_of(" \t\r\n"));
      if (!rest_.starts_with('#')) return;
      take_up_to(rest_.find_first_of("\r\n"));
    }
  }

  std::string name() {
    return take_up_to(std::ranges::find_if_not(rest_, is_name_character) - rest_.begin());
  }

  // A rule goes on until the next one begins, so it may span lines anywhere.
  bool at_definition() const {
    Parser ahead = *this;
    if (ahead.name().empty()) return false;
    ahead.skip();
    return ahead.take("::=");
  }

  Expression choice(int depth) {
    Expression all{.kind = Kind::kChoice};
    do all.parts.push_back(sequence(depth));
    while (take("|"));
    return all;
  }

  Expression sequence(int depth) {
    Expression all;
    for (skip(); !rest_.empty() && rest_[0] != '|' && rest_[0] != ')' && !at_definition(); skip())
      all.parts.push_back(repeated(atom(depth)));
    return all;
  }

  Expression atom(int depth) {
    if (take("\"")) return literal();
    if (take("[")) return character_class();
    if (take(".")) return {.kind = Kind::kSet, .set = ~CharSet()};
    if (rest_.starts_with('!')) fail("a negated token is not supported");
    if (rest_.starts_with('<')) {
      if (rest_.find('>') == std::string_view::npos) fail("expected >");
      return {.kind = Kind::kToken, .text = take_up_to(rest_.find('>') + 1)};
    }
    if (take("(")) {
      if (depth == kMaxNesting) fail(fmt::format("groups may nest {} deep", kMaxNesting));
      Expression group = choice(depth + 1);
      expect(")");
      return group;
    }
    Expression reference{.kind = Kind::kRule, .text = name()};
    if (reference.text.empty()) fail("expected a rule, a string, a character class or a group");
    return reference;
  }

  Expression repeated(Expression part) {
    for (int count = 0; count < 3; ++count) {
      Expression repeat{.kind = Kind::kRepeat, .max = kUnlimited};
      skip();
      if (take("+"))
        repeat.min = 1;
      else if (take("?"))
        repeat.max = 1;
      else if (take("{"))
        bounds(repeat);
      else if (!take("*"))
        break;
      repeat.parts.push_back(std::move(part));
      part = std::move(repeat);
    }
    return part;
  }

  void bounds(Expression& repeat) {
    repeat.min = number(-1);
    repeat.max = take(",") ? number(kUnlimited) : repeat.min;
    expect("}");
    repeat.min = std::max(repeat.min, 0);
    if (repeat.min > repeat.max) fail("expected {m}, {m,} or {m,n}, with m at most n");
  }

  int number(int fallback) {
    skip();
    const std::string digits = take_up_to(rest_.find_first_not_of("0123456789"));
    int value = fallback;
    if (!digits.empty() &&
        std::from_chars(digits.data(), digits.data() + digits.size(), value).ec != std::errc())
      fail("the count is too large");
    skip();
    return value;
  }

  Expression literal() {
    Expression text{.kind = Kind::kText};
    while (!take("\"")) text.text += to_utf8(character('"'));
    return text;
  }

  Expression character_class() {
    const bool negated = take("^");
    std::vector<Range> ranges;
    while (!take("]")) {
      const char32_t first = character(']');
      const char32_t last = !rest_.starts_with("-]") && take("-") ? character(']') : first;
      if (first > last) fail("a range of characters runs backwards");
      ranges.push_back({first, last});
    }
    const CharSet set(std::move(ranges));
    return {.kind = Kind::kSet, .set = negated ? ~set : set};
  }

  char32_t character(char closing) {
    const bool escaped = take("\\");
    if (rest_.empty()) fail(fmt::format("expected {}", closing));
    const auto [code, size] = first_character(rest_);
    rest_.remove_prefix(size);
    if (!escaped) return code;
    switch (code) {
      case 'n': return '\n';
      case 'r': return '\r';
      case 't': return '\t';
      case 'x': return hexadecimal(2);
      case 'u': return hexadecimal(4);
      case 'U': return hexadecimal(8);
      default:
        if (code > 0x7F || std::ispunct(static_cast<int>(code)) == 0) fail("unknown escape");
        return code;
    }
  }

  char32_t hexadecimal(size_t count) {
    const std::string digits = take_up_to(count);
    uint32_t code = UINT32_MAX;
    const char* const end = digits.data() + digits.size();
    if (digits.size() < count || std::from_chars(digits.data(), end, code, 16).ptr != end ||
        code > kLastCharacter)
      fail(fmt::format("expected a character's code in {} hexadecimal digits", count));
    return code;
  }

  std::string_view source_, rest_;
};

}  // namespace

Productions parse_gbnf(std::string_view source) {
  if (source.size() > kMaxSourceBytes) throw GrammarError("a grammar may have at most 1 MiB");
  return Parser(source).productions();
}

}  // namespace tessera::grammar
