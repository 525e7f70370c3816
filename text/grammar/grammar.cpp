#include "text/grammar/grammar.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "text/grammar/gbnf.h"
#include "text/grammar/masks.h"
#include "text/grammar/regex.h"
#include "text/grammar/schema/values.h"
#include "text/reply/harmony.h"
#include "text/reply/white_space.h"

namespace tessera {
namespace grammar {
namespace {

constexpr int kMaxBlankLines = 2;  // Before and between the parts of a reply.

std::vector<ControlToken> tags_of(const TokenIndex& tokens, const ReplySyntax& syntax) {
  std::vector<ControlToken> tags = tokens.control_tokens();
  std::erase_if(tags, [&](const ControlToken& token) { return !syntax.uses(token.spelling); });
  return tags;
}

Style style_of(ArgumentForm form) {
  if (form == ArgumentForm::kGemma) return Style::kGemma;
  return form == ArgumentForm::kPython ? Style::kPython : Style::kJsonOneLine;
}

// The rules for a whole reply.
class ReplyBuilder {
 public:
  ReplyBuilder(const ReplyRules& reply, const TokenIndex& tokens, Rules& rules)
      : reply_(reply),
        tokenizer_(tokens.tokenizer()),
        rules_(rules),
        speller_(rules, tags_of(tokens, reply.syntax)),
        gap_(rules.repeat(rules.text("\n"), 0, kMaxBlankLines)) {}

  RuleId build() {
    const RuleId json = reply_.answer_text ? text_answer(*reply_.answer_text) : json_answer();
    if (reply_.syntax.harmony) return rules_.sequence({messages(json), Rules::kEnd});
    const RuleId called = reply_.tools.empty() ? Rules::kNever : calls();
    const auto answer = [&](RuleId before_json) {
      const RuleId only_calls = rules_.sequence({gap_, called});
      if (reply_.must_call) return only_calls;
      if (!has_format()) return prose_or(called);
      return rules_.choice({only_calls, rules_.sequence({before_json, json})});
    };
    std::vector<RuleId> options;
    if (reply_.start != ReplyStart::kReasoning) options.push_back(answer(Rules::kEmpty));
    if (reply_.start != ReplyStart::kAnswer)
      options.push_back(rules_.sequence({reasoning(), answer(gap_)}));
    return rules_.sequence({rules_.choice(std::move(options)), Rules::kEnd});
  }

 private:
  bool has_format() const { return reply_.answer_schema != nullptr || reply_.answer_text; }

  RuleId text_answer(const TextRule& rule) {
    Budget& budget = rules_.budget();
    budget.blame({});
    if (rule.kind == TextRule::Kind::kGbnf)
      return compile_gbnf(rule.sources.at(0), tokenizer_, speller_);
    return speller_.strings(rule.kind == TextRule::Kind::kPattern
                                ? matching("^(?:" + rule.sources.at(0) + ")$", budget)
                                : exactly({rule.sources.begin(), rule.sources.end()}, budget),
                            Escapes::kNone);
  }

  RuleId json_answer() {
    if (reply_.answer_schema == nullptr) return Rules::kNever;
    Notation notation(speller_, Style::kJson);
    // OpenAI promises this order, and clients rely on it to put reasons before conclusions.
    return Values(*reply_.answer_schema, notation, KeyOrder::kSchema).whole(kAnyType);
  }

  RuleId text_without(const Automaton& banned) {
    return speller_.strings(Automaton::anything().without(banned, rules_.budget()), Escapes::kNone);
  }

  RuleId reasoning() {
    const ReplySyntax& syntax = reply_.syntax;
    const bool opened = reply_.start == ReplyStart::kReasoning;
    return rules_.sequence({opened ? Rules::kEmpty : speller_.markup(syntax.reasoning_open),
                            text_without(containing(syntax.reasoning_close, rules_.budget())),
                            speller_.markup(syntax.reasoning_close)});
  }

  // Prose cannot hold the trigger, so a model that writes it has begun a call.
  RuleId prose_or(RuleId called) {
    if (reply_.tools.empty()) return text_without(Automaton::nothing());
    const std::string_view trigger = reply_.syntax.calls->trigger;
    if (trigger.empty())
      return rules_.choice({text_without(matching(R"(^[ \t-\r]*\{)", rules_.budget())),
                            rules_.sequence({gap_, called})});
    return rules_.sequence(
        {text_without(containing(trigger, rules_.budget())), rules_.optional(called)});
  }

  RuleId calls() {
    const CallSyntax& syntax = *reply_.syntax.calls;
    const std::vector<RuleId> arguments = all_arguments(syntax);
    std::vector<RuleId> options;
    options.reserve(arguments.size());
    for (size_t tool = 0; tool < arguments.size(); ++tool)
      options.push_back(rules_.sequence({rules_.text(reply_.tools[tool].name),
                                         speller_.markup(syntax.after_name), arguments[tool]}));
    const RuleId call =
        rules_.sequence({speller_.markup(syntax.before_name), rules_.choice(std::move(options)),
                         speller_.markup(syntax.after_arguments)});
    const bool several = reply_.parallel_calls && !syntax.trigger.empty();
    const RuleId more =
        rules_.repeat(rules_.sequence({speller_.markup(syntax.between_calls), call}), 0,
                      several ? kUnlimited : 0);
    return rules_.sequence(
        {speller_.markup(syntax.before_calls), call, more, speller_.markup(syntax.after_calls)});
  }

  // In harmony: any reasoning, and then the answer or a call. Words to the user may precede a call
  // where prose is allowed.
  RuleId messages(RuleId formatted) {
    const RuleId prose = text_without(containing(harmony::kEnd, rules_.budget()));
    const RuleId answer = reply_.must_call ? Rules::kNever : has_format() ? formatted : prose;
    if (reply_.start == ReplyStart::kAnswer) return answer;

    const RuleId next = speller_.markup(std::string(harmony::kEnd).append(harmony::kNextMessage));
    const RuleId preamble =
        rules_.sequence({speller_.markup("<|channel|>commentary<|message|>"), prose, next});
    const bool may_speak = !reply_.must_call && !has_format();
    const RuleId final_header = rules_.sequence(
        {speller_.markup("<|channel|>final"),
         reply_.answer_schema != nullptr ? json_header_end() : speller_.markup(harmony::kMessage)});
    const RuleId last = rules_.sequence(
        {may_speak ? rules_.optional(preamble) : Rules::kEmpty,
         rules_.choice({rules_.sequence({final_header, answer}), addressed_call()})});
    const RuleId thought = rules_.sequence({reasoning(), speller_.markup(harmony::kNextMessage)});
    return rules_.sequence(
        {reply_.start == ReplyStart::kReasoning ? thought : rules_.optional(thought), last});
  }

  RuleId json_header_end() {
    std::vector<RuleId> types;
    for (const std::string_view type : {"", " json", " <|constrain|>json", "<|constrain|>json"})
      types.push_back(speller_.markup(type));
    return rules_.sequence({rules_.choice(std::move(types)), speller_.markup(harmony::kMessage)});
  }

  // The recipient comes before the channel or after it.
  RuleId addressed_call() {
    if (reply_.tools.empty()) return Rules::kNever;
    const std::vector<RuleId> arguments = all_arguments(*reply_.syntax.calls);
    const RuleId channel = speller_.markup("<|channel|>commentary");
    const RuleId to = rules_.sequence({rules_.text(" to="), rules_.text(harmony::kNamespace)});
    const RuleId header_end = json_header_end();
    std::vector<RuleId> before, after;
    for (size_t tool = 0; tool < arguments.size(); ++tool) {
      const RuleId name = rules_.text(reply_.tools[tool].name);
      before.push_back(rules_.sequence({name, channel, header_end, arguments[tool]}));
      after.push_back(rules_.sequence({name, header_end, arguments[tool]}));
    }
    return rules_.choice({rules_.sequence({to, rules_.choice(std::move(before))}),
                          rules_.sequence({channel, to, rules_.choice(std::move(after))})});
  }

  // Strict tools go first, so that the others get only the budget that is left.
  std::vector<RuleId> all_arguments(const CallSyntax& syntax) {
    static const Json kNoParameters = Json::parse(R"({"properties": {}})");
    static const Json kAnyParameters = Json::object();
    const bool tagged = syntax.form == ArgumentForm::kTagged;
    Notation notation(speller_, style_of(syntax.form),
                      tagged ? trim_space(syntax.tags.after_value) : "");
    const auto compile = [&](const Json& parameters) {
      // In a fixed order, a model that began with a later argument would lose the earlier ones.
      Values values(parameters, notation, KeyOrder::kAny);
      if (syntax.form == ArgumentForm::kPython) return values.keywords();
      return tagged ? values.tagged(syntax.tags) : values.whole(kObject);
    };

    std::vector<RuleId> arguments(reply_.tools.size(), compile(kAnyParameters));
    for (const bool strict : {true, false}) {
      for (size_t index = 0; index < arguments.size(); ++index) {
        const ToolRule& tool = reply_.tools[index];
        if (tool.strict != strict) continue;
        try {
          arguments[index] = compile(tool.parameters != nullptr ? *tool.parameters : kNoParameters);
        } catch (GrammarError& error) {
          error.tool = index;
          if (strict) throw;
        }
      }
    }
    rules_.budget() = {};
    return arguments;
  }

  const ReplyRules& reply_;
  const Tokenizer& tokenizer_;
  Rules& rules_;
  Speller speller_;
  RuleId gap_;
};

}  // namespace
}  // namespace grammar

Matcher::Matcher(std::shared_ptr<grammar::Masks> masks, int32_t root)
    : masks_(std::move(masks)), position_(masks_->start(root)) {}

void Matcher::accept(Token token) {
  grammar::Masks::Position next = masks_->after(position_, token);
  if (next == nullptr)
    throw std::invalid_argument("the grammar does not allow token " + std::to_string(token));
  position_ = std::move(next);
}

void Matcher::allow(std::span<uint32_t> mask) { masks_->write(position_, mask); }

std::vector<Token> Matcher::forced(int most) {
  return masks_->forced(position_, std::max(most, 0));
}

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer)
    : tokens_(std::make_shared<grammar::TokenIndex>(tokenizer)) {}

Matcher GrammarCompiler::compile(const ReplyRules& rules) const {
  grammar::Rules built(tokens_->alphabet());
  const grammar::RuleId root = grammar::ReplyBuilder(rules, *tokens_, built).build();
  if (!built.viable(root) || tokens_->tokenizer().end_tokens().empty())
    throw GrammarError("the model's vocabulary cannot write such a reply");
  return {std::make_shared<grammar::Masks>(tokens_, std::move(built)), root};
}

}  // namespace tessera
