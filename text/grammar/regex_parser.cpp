#include "text/grammar/regex_parser.h"

#include <cctype>
#include <charconv>
#include <optional>
#include <string>
#include <utility>

#include "text/unicode.h"

namespace tessera::grammar {
namespace {

using Kind = Regex::Kind;

constexpr int kMaxDepth = 64;

CharSet only(char32_t code) { return {{code, code}}; }

bool is_single(const CharSet& set) {
  return set.ranges().size() == 1 && set.ranges()[0].first == set.ranges()[0].last;
}

// \d, \w and \s, and their opposites.
std::optional<CharSet> named_class(char32_t letter) {
  switch (letter) {
    case 'd': return CharSet{{'0', '9'}};
    case 'w': return CharSet{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    case 's':
      return CharSet{{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680},
                     {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F},
                     {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
    case 'D':
    case 'W':
    case 'S': return ~*named_class(letter - 'A' + 'a');
    default: return std::nullopt;
  }
}

[[noreturn]] void malformed(std::string_view fault) {
  refuse("pattern", "is not a regular expression: " + std::string(fault));
}

[[noreturn]] void unsupported(std::string_view feature) {
  refuse("pattern", "uses " + std::string(feature) + ", which is not supported");
}

class Parser {
 public:
  explicit Parser(std::string_view pattern) : rest_(pattern) {}

  Regex whole() {
    Regex regex = choice(0);
    if (!rest_.empty()) malformed("a ')' has no '('");
    return regex;
  }

 private:
  bool accept(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  char32_t take() {
    if (rest_.empty()) malformed("it ends too soon");
    const Character character = first_character(rest_);
    rest_.remove_prefix(character.size);
    return character.code;
  }

  Regex choice(int depth) {
    if (depth > kMaxDepth) refuse("pattern", "is nested too deeply");
    Regex options{.kind = Kind::kChoice};
    do options.parts.push_back(sequence(depth));
    while (accept("|"));
    return options.parts.size() == 1 ? std::move(options.parts[0]) : std::move(options);
  }

  Regex sequence(int depth) {
    Regex items;
    while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') {
      Regex item = atom(depth);
      if (std::optional<Regex> repeat = quantifier()) {
        repeat->parts.push_back(std::move(item));
        item = std::move(*repeat);
        accept("?");  // Laziness does not change what matches.
      }
      items.parts.push_back(std::move(item));
    }
    return items;
  }

  std::optional<Regex> quantifier() {
    const auto times = [](int min, int max) {
      return Regex{.kind = Kind::kRepeat, .min = min, .max = max};
    };
    if (accept("*")) return times(0, Regex::kForever);
    if (accept("+")) return times(1, Regex::kForever);
    if (accept("?")) return times(0, 1);
    Parser ahead = *this;  // A brace that starts no count is itself.
    if (!ahead.accept("{")) return std::nullopt;
    const std::optional<int> min = ahead.count();
    if (!min) return std::nullopt;
    const int max = ahead.accept(",") ? ahead.count().value_or(Regex::kForever) : *min;
    if (!ahead.accept("}")) return std::nullopt;
    if (max < *min) malformed("a count's bounds are out of order");
    *this = ahead;
    return times(*min, max);
  }

  std::optional<int> count() {
    if (rest_.empty() || rest_[0] < '0' || rest_[0] > '9') return std::nullopt;
    int value = Regex::kForever - 1;  // It stays so if the number is larger.
    const char* const end = std::from_chars(rest_.begin(), rest_.end(), value).ptr;
    rest_.remove_prefix(end - rest_.begin());
    return value;
  }

  Regex atom(int depth) {
    const auto one_of = [](CharSet set) {
      return Regex{.kind = Kind::kSet, .set = std::move(set)};
    };
    if (quantifier()) malformed("there is nothing to repeat");
    if (accept("^")) return {.kind = Kind::kBegin};
    if (accept("$")) return {.kind = Kind::kEnd};
    if (accept("(")) return group(depth);
    if (accept("[")) return one_of(bracket());
    if (accept(".")) return one_of(~CharSet{{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}});
    return one_of(character());
  }

  Regex group(int depth) {
    Regex result;
    if (accept("?=")) {
      result.kind = Kind::kAhead;
    } else if (accept("?!")) {
      result.kind = Kind::kNotAhead;
    } else if (accept("?<=") || accept("?<!")) {
      unsupported("look-behind");
    } else if (accept("?<") || accept("?P<")) {
      while (take() != '>') continue;
    } else if (!accept("?:") && accept("?")) {
      unsupported("flags");
    }
    result.parts.push_back(choice(depth + 1));
    if (!accept(")")) malformed("a '(' has no ')'");
    return result;
  }

  CharSet bracket() {
    const bool negated = accept("^");
    std::vector<Range> ranges;
    while (!accept("]")) {
      if (rest_.starts_with("[:")) unsupported("a POSIX class");
      CharSet item = character();
      if (is_single(item) && !rest_.starts_with("-]") && accept("-")) {
        const CharSet last = character();
        const Range span{item.ranges()[0].first, last.ranges()[0].first};
        if (is_single(last) && span.last < span.first) malformed("a range is out of order");
        item = is_single(last) ? CharSet{span} : item | only('-') | last;
      }
      ranges.insert(ranges.end(), item.ranges().begin(), item.ranges().end());
    }
    const CharSet set(std::move(ranges));
    return negated ? ~set : set;
  }

  CharSet character() {
    if (!accept("\\")) return only(take());
    const char32_t code = take();
    if (const std::optional<CharSet> set = named_class(code)) return *set;
    if (code > 0x7F || std::isalnum(static_cast<int>(code)) == 0) return only(code);
    switch (code) {
      case '0': return only(0);
      case 't': return only('\t');
      case 'n': return only('\n');
      case 'v': return only('\v');
      case 'f': return only('\f');
      case 'r': return only('\r');
      case 'x': return only(hexadecimal(2));
      case 'u': return only(unicode_escape());
      default: unsupported("\\" + to_utf8(code));
    }
  }

  char32_t unicode_escape() {
    if (accept("{")) {
      const char32_t code = hexadecimal(rest_.find('}'));
      accept("}");
      return code;
    }
    const char32_t high = hexadecimal(4);
    Parser ahead = *this;
    if (high >> 10 != 0xD800 >> 10 || !ahead.accept("\\u")) return high;
    const char32_t low = ahead.hexadecimal(4);
    if (low >> 10 != 0xDC00 >> 10) return high;
    *this = ahead;
    return 0x10000 + ((high & 0x3FF) << 10) + (low & 0x3FF);
  }

  char32_t hexadecimal(size_t digits) {
    const std::string_view text = rest_.substr(0, digits);
    uint32_t code = UINT32_MAX;
    const char* const end = std::from_chars(text.begin(), text.end(), code, 16).ptr;
    if (text.size() != digits || end != text.end() || code > kLastCharacter)
      malformed("an escape has no valid code");
    rest_.remove_prefix(digits);
    return code;
  }

  std::string_view rest_;
};

}  // namespace

Regex parse_regex(std::string_view pattern, Budget& budget) {
  budget.spend(4 * pattern.size());
  return Parser(pattern).whole();
}

}  // namespace tessera::grammar
