#include "text/grammar/gbnf.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <utility>

#include "text/grammar/gbnf_parser.h"

namespace tessera::grammar {
namespace {

using Kind = Expression::Kind;

// Refuses what the recognizer could not enter: a rule that leads back to itself before it matches
// anything, or one that can begin in too many ways.
class OpeningCheck {
 public:
  explicit OpeningCheck(const Productions& productions) : productions_(productions) {}

  void run() {
    for (const auto& [name, expression] : productions_) visit(expression);
  }

 private:
  static constexpr int64_t kMaxWays = 50'000;
  static constexpr int kMaxDepth = 512;

  struct Opening {
    bool may_be_empty = false;
    int64_t ways = 1;
  };

  static int64_t bounded(int64_t ways) {
    if (ways > kMaxWays) throw GrammarError("a part of it can begin in too many ways");
    return ways;
  }

  // A match may resume at any part of a sequence.
  void visit(const Expression& expression) {
    opening(expression, 0);
    int64_t ways = 0;
    for (const Expression& part : expression.parts) {
      visit(part);
      const Opening own = opening(part, 0);
      ways = own.may_be_empty ? bounded(ways + own.ways) : 0;
    }
  }

  Opening opening(const Expression& expression, int depth) {
    if (depth > kMaxDepth) throw GrammarError("its rules nest too deeply");
    if (const auto found = known_.find(&expression); found != known_.end()) {
      if (const std::optional<Opening>& known = found->second) return *known;
      throw GrammarError(fmt::format("the rule {:.80?} is left-recursive", latest_rule_));
    }
    known_[&expression] = std::nullopt;
    const Opening own = work_out(expression, depth + 1);
    known_[&expression] = own;
    return own;
  }

  Opening work_out(const Expression& expression, int depth) {
    switch (expression.kind) {
      case Kind::kRule: {
        const auto found = productions_.find(expression.text);
        if (found == productions_.end())
          throw GrammarError(fmt::format("the rule {:.80?} is not defined", expression.text));
        latest_rule_ = expression.text;
        return opening(found->second, depth);
      }
      case Kind::kRepeat: {
        const Opening once = opening(expression.parts[0], depth);
        const int64_t times =
            expression.max == kUnlimited ? expression.min + int64_t{1} : expression.max;
        return {once.may_be_empty || expression.min == 0,
                bounded(1 + once.ways * (once.may_be_empty ? times : 1))};
      }
      case Kind::kSequence:
      case Kind::kChoice: return of_parts(expression, depth);
      default: return {.may_be_empty = expression.kind == Kind::kText && expression.text.empty()};
    }
  }

  Opening of_parts(const Expression& expression, int depth) {
    const bool in_turn = expression.kind == Kind::kSequence;
    Opening all{in_turn, expression.parts.empty() ? 1 : 0};
    for (const Expression& part : expression.parts) {
      const Opening own = opening(part, depth);
      all = {own.may_be_empty || (!in_turn && all.may_be_empty), bounded(all.ways + own.ways)};
      if (in_turn && !all.may_be_empty) break;
    }
    return all;
  }

  const Productions& productions_;
  std::map<const Expression*, std::optional<Opening>> known_;  // Empty while it is worked out.
  std::string_view latest_rule_;
};

class Builder {
 public:
  Builder(const Tokenizer& tokenizer, Speller& speller)
      : tokenizer_(tokenizer), speller_(speller), rules_(speller.rules()) {}

  RuleId root(const Productions& productions) {
    for (const auto& [name, expression] : productions) named_[name] = rules_.open_choice();
    for (const auto& [name, expression] : productions)
      rules_.add_option(named_[name], build(expression));
    return named_["root"];
  }

 private:
  RuleId build(const Expression& expression) {
    switch (expression.kind) {
      case Kind::kText: return rules_.text(expression.text);
      case Kind::kSet: return speller_.character(expression.set, Escapes::kNone);
      case Kind::kToken: return token(expression.text);
      case Kind::kRule: return named_[expression.text];
      case Kind::kRepeat: return repeat(build(expression.parts[0]), expression);
      default: break;
    }
    std::vector<RuleId> parts;
    parts.reserve(expression.parts.size());
    for (const Expression& part : expression.parts) parts.push_back(build(part));
    if (expression.kind == Kind::kChoice) return rules_.choice(std::move(parts));
    RuleId rest = Rules::kEmpty;
    for (size_t i = parts.size(); i-- > 0;) rest = rules_.sequence({parts[i], rest});
    return rest;
  }

  RuleId repeat(RuleId part, const Expression& bounds) {
    return part == Rules::kEmpty ? part : rules_.repeat(part, bounds.min, bounds.max);
  }

  // A token that is not a control token stands for its text, however that is spelled.
  RuleId token(std::string_view written) {
    std::vector<Token> tokens{-1};
    if (!written.starts_with("<[") || !written.ends_with("]>"))
      tokens = tokenizer_.encode(written, {.continues = true});
    else if (std::from_chars(written.data() + 2, &written.back(), tokens[0]).ptr !=
             &written.back() - 1)
      tokens.clear();
    if (tokens.size() != 1 || tokenizer_.bytes(tokens[0]).empty())
      throw GrammarError(fmt::format("{:.80?} is not a token of this model", written));
    if (tokenizer_.ends_generation(tokens[0]))
      throw GrammarError(fmt::format("{:.80?} ends a reply by itself: leave it out", written));
    return tokenizer_.is_control(tokens[0]) ? rules_.control(tokens[0])
                                            : rules_.text(tokenizer_.bytes(tokens[0]));
  }

  const Tokenizer& tokenizer_;
  Speller& speller_;
  Rules& rules_;
  std::map<std::string, RuleId> named_;
};

}  // namespace

RuleId compile_gbnf(std::string_view source, const Tokenizer& tokenizer, Speller& speller) {
  const Productions productions = parse_gbnf(source);
  if (!productions.contains("root")) throw GrammarError("there is no rule \"root\"");
  OpeningCheck(productions).run();
  const RuleId root = Builder(tokenizer, speller).root(productions);
  if (!speller.rules().viable(root))
    throw GrammarError("no text that the model can write matches it");
  return root;
}

}  // namespace tessera::grammar
