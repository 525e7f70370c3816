#include "text/grammar/schema/notation.h"

#include <nlohmann/json.hpp>
#include <string>

#include "text/grammar/regex.h"

namespace tessera::grammar {
namespace {

// White space is bounded, or a model that dislikes its options could write it for ever.
constexpr int kMaxIndentSpaces = 20;
constexpr int kMaxIndentTabs = 10;

RuleId line_break(Rules& rules) {
  const RuleId indent = rules.choice({rules.repeat(rules.text(" "), 0, kMaxIndentSpaces),
                                      rules.repeat(rules.text("\t"), 1, kMaxIndentTabs)});
  return rules.sequence({rules.text("\n"), indent});
}

}  // namespace

const Automaton& bare_keys() {
  static const Automaton keys = [] {
    Budget budget;
    return matching(R"(^[^\x00-\x20":,<>\[\]{}]+$)", budget);
  }();
  return keys;
}

Notation::Notation(Speller& speller, Style style, std::string_view terminator)
    : speller_(speller), rules_(speller.rules()), style_(style) {
  const bool gemma = style == Style::kGemma;
  if (gemma) terminator = kGemmaQuote;
  if (!terminator.empty()) terminated_ = containing(terminator, rules_.budget());

  const RuleId space = gemma ? Rules::kEmpty : rules_.optional(rules_.text(" "));
  const bool indented = style == Style::kJson;
  const RuleId gap = indented ? rules_.choice({space, line_break(rules_)}) : space;
  const RuleId padding = indented ? gap : Rules::kEmpty;
  const RuleId comma = rules_.sequence({rules_.text(","), gap});
  quote_ = speller_.markup(gemma ? kGemmaQuote : "\"");
  colon_ = rules_.sequence({rules_.text(":"), space});
  array_ = {rules_.text("["), rules_.text("]"), padding, comma, padding};
  object_ = {rules_.text("{"), rules_.text("}"), padding, comma, padding};
}

RuleId Notation::number(const NumberLimits& limits) {
  std::string key = limits.integer ? "integer" : "number";
  for (const Bound& bound : limits.bounds)
    key.append(bound.upper ? "<" : ">")
        .append(bound.exclusive ? "" : "=")
        .append(bound.value.str());
  for (const Decimal& divisor : limits.divisors) key.append("%").append(divisor.str());
  if (const auto known = numbers_.find(key); known != numbers_.end()) return known->second;
  const RuleId rule = speller_.strings(number_spellings(limits, rules_.budget()), Escapes::kNone);
  return numbers_[key] = rule;
}

bool Notation::is_writable(std::string_view text) const {
  return !terminated_ || !terminated_->matches(text);
}

Automaton Notation::writable(const Automaton& set) {
  return terminated_ ? set.without(*terminated_, rules_.budget()) : set;
}

RuleId Notation::raw_string(const Automaton& set, int max_length) {
  return speller_.strings(writable(set), Escapes::kNone, max_length);
}

RuleId Notation::raw_string(std::string_view text) {
  return is_writable(text) ? rules_.text(text) : Rules::kNever;
}

RuleId Notation::string(const Automaton& set, int max_length) {
  const Escapes escapes = style_ == Style::kGemma ? Escapes::kNone : Escapes::kJson;
  return rules_.sequence({quote_, speller_.strings(writable(set), escapes, max_length), quote_});
}

RuleId Notation::string(std::string_view text) {
  if (style_ == Style::kGemma) return rules_.sequence({quote_, raw_string(text), quote_});
  return raw_string(Json(text).dump());
}

RuleId Notation::key(std::string_view name) {
  const bool bare = style_ == Style::kGemma && bare_keys().matches(name);
  return rules_.sequence({bare ? rules_.text(name) : string(name), colon_});
}

RuleId Notation::key(const Automaton& names) {
  if (style_ != Style::kGemma) return rules_.sequence({string(names, kUnlimited), colon_});
  const Automaton bare = names.both(bare_keys(), rules_.budget());
  return rules_.sequence({speller_.strings(bare, Escapes::kNone), colon_});
}

RuleId Notation::constant(const Json& value, int depth) {
  if (value.is_string()) return string(value.get_ref<const std::string&>());
  if (style_ == Style::kPython && (value.is_null() || value.is_boolean())) {
    const std::string_view word = value.is_null() ? "None" : value.get<bool>() ? "True" : "False";
    return rules_.choice({rules_.text(word), rules_.text(value.dump())});
  }
  if (!value.is_structured()) return rules_.text(value.dump());
  check_constant_depth(depth);
  const Brackets& brackets = value.is_array() ? array_ : object_;
  RuleId rest =
      value.empty() ? brackets.close : rules_.sequence({brackets.after_last, brackets.close});
  for (auto item = value.end(); item != value.begin();) {
    --item;
    rest = rules_.sequence({item == value.begin() ? brackets.before_first : brackets.between,
                            value.is_object() ? key(item.key()) : Rules::kEmpty,
                            constant(*item, depth + 1), rest});
  }
  return rules_.sequence({brackets.open, rest});
}

}  // namespace tessera::grammar
