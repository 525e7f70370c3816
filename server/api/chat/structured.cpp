#include "server/api/chat/structured.h"

#include <fmt/format.h>

#include <memory>
#include <nlohmann/json.hpp>
#include <utility>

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

}  // namespace

std::optional<AnswerFormat> read_answer_format(const Field& body) {
  const Field in_chat = body["response_format"];
  // llama-server's clients leave out the wrapper.
  std::optional<AnswerFormat> answer = read_format(
      in_chat, in_chat["schema"] ? in_chat["schema"] : in_chat["json_schema"]["schema"]);
  for (const Field& format :
       {body["text"]["format"], body["output_config"]["format"], body["output_format"]}) {
    std::optional<AnswerFormat> other = read_format(format, format["schema"]);
    if (!other) continue;
    if (answer && answer->source.json() != format.json())
      format.refuse("is a second format for the answer: send only one");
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
  if (answer) rules.answer_schema = answer->schema != nullptr ? answer->schema : &any_object;
  try {
    work.constraint = as_constraint(model.grammars.compile(rules));
  } catch (const GrammarError& error) {
    const Field& source = !error.tool && answer ? answer->source : tools[error.tool.value_or(0)];
    source.refuse(fmt::format("cannot be enforced: {}", error.what()), "invalid_json_schema");
  }
  work.stop_tokens = model.tokenizer.end_tokens();  // Despite ignore_eos: nothing else may follow.
}

}  // namespace tessera
