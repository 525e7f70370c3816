#include "server/api/chat/structured.h"

#include <fmt/format.h>

#include <memory>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/api/unsupported_fields.h"

namespace tessera {
namespace {

class GrammarConstraint final : public Constraint {
 public:
  explicit GrammarConstraint(Matcher matcher) : matcher_(std::move(matcher)) {}

  std::unique_ptr<Constraint> clone() const override {
    return std::make_unique<GrammarConstraint>(matcher_);
  }
  void accept(Token token) override { matcher_.accept(token); }
  void allow(std::span<uint32_t> mask) override { matcher_.allow(mask); }
  std::vector<Token> forced(int most) override { return matcher_.forced(most); }

 private:
  Matcher matcher_;
};

std::optional<AnswerFormat> read_format(const Field& format, const Field& schema) {
  if (!format) return std::nullopt;
  const std::string& type = format["type"].one_of({"text", "json_object", "json_schema"});
  if (type == "text") return std::nullopt;
  const bool any_object = type == "json_object" && (!schema || schema.object().empty());
  return AnswerFormat{format, any_object ? nullptr : &schema.object()};
}

// A schema that came as text, kept for as long as the format.
AnswerFormat read_schema(const Field& field) {
  if (!field.json().is_string()) return {field, &field.object()};
  try {
    const auto parsed = std::make_shared<const Json>(parse_object(field.text()));
    return {.source = field, .schema = parsed.get(), .kept = parsed};
  } catch (const ApiError&) {
    field.refuse("must be a JSON schema, or the text of one");
  }
}

AnswerFormat read_text_rule(const Field& field, TextRule::Kind kind) {
  TextRule rule{kind};
  if (kind != TextRule::Kind::kChoice) rule.sources.push_back(field.text());
  for (size_t i = 0; kind == TextRule::Kind::kChoice && i < field.size(); ++i)
    rule.sources.push_back(field.at(i).text());
  return {.source = field, .text = std::move(rule)};
}

// Front ends send llama-server's and vLLM's fields empty when they are off.
std::vector<AnswerFormat> read_foreign_formats(const Field& body) {
  const auto is_on = [](const Field& field) {
    return field && field.json() != Json("") && field.json() != Json::array();
  };
  const Field vllm = body["structured_outputs"];
  refuse_any_of(vllm, {"structural_tag", "whitespace_pattern"});
  std::vector<AnswerFormat> formats;
  for (const Field& field : {body["json_schema"], body["guided_json"], vllm["json"]})
    if (is_on(field)) formats.push_back(read_schema(field));
  if (vllm["json_object"].flag(false)) formats.push_back({vllm["json_object"]});
  using enum TextRule::Kind;
  for (const auto& [field, kind] : {std::pair(body["grammar"], kGbnf),
                                    {body["guided_grammar"], kGbnf},
                                    {vllm["grammar"], kGbnf},
                                    {body["guided_regex"], kPattern},
                                    {vllm["regex"], kPattern},
                                    {body["guided_choice"], kChoice},
                                    {vllm["choice"], kChoice}})
    if (is_on(field)) formats.push_back(read_text_rule(field, kind));
  return formats;
}

}  // namespace

std::optional<AnswerFormat> read_answer_format(const Field& body) {
  const Field in_chat = body["response_format"];
  // llama-server's clients leave out the wrapper.
  std::optional<AnswerFormat> answer = read_format(
      in_chat, in_chat["schema"] ? in_chat["schema"] : in_chat["json_schema"]["schema"]);
  std::vector<AnswerFormat> others = read_foreign_formats(body);
  for (const Field& format :
       {body["text"]["format"], body["output_config"]["format"], body["output_format"]})
    if (auto other = read_format(format, format["schema"])) others.push_back(std::move(*other));
  for (AnswerFormat& other : others) {
    if (answer && answer->source.json() != other.source.json())
      other.source.refuse("is a second format for the answer: send only one");
    answer = std::move(other);
  }
  return answer;
}

std::shared_ptr<const Constraint> as_constraint(Matcher matcher) {
  return std::make_shared<GrammarConstraint>(std::move(matcher));
}

void constrain(Request& work, ReplyRules rules, const std::optional<AnswerFormat>& answer,
               std::span<const Field> tools, const ServedModel& model) {
  if (work.constraint)
    (answer ? answer->source : tools.front())
        .refuse("cannot be enforced together with 'allowed_token_ids' or 'bad_words'",
                "unsupported_parameter");
  const Json any_object = {{"type", "object"}};
  if (answer && answer->text)
    rules.answer_text = answer->text;
  else if (answer)
    rules.answer_schema = answer->schema != nullptr ? answer->schema : &any_object;
  try {
    work.constraint = as_constraint(model.grammars.compile(rules));
  } catch (const GrammarError& error) {
    const Field& source = !error.tool && answer ? answer->source : tools[error.tool.value_or(0)];
    source.refuse(fmt::format("cannot be enforced: {}", error.what()),
                  rules.answer_text && !error.tool ? "invalid_grammar" : "invalid_json_schema");
  }
  // Despite ignore_eos: nothing else may follow.
  for (const Token token : model.tokenizer.end_tokens()) work.stop_tokens.push_back(token);
}

}  // namespace tessera
