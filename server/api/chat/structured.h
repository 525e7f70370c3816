// Holds a generation to a JSON schema, or to calls of tools.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "server/api/generation.h"
#include "server/api/json.h"
#include "text/grammar/grammar.h"

namespace tessera {

// What a reply must be.
struct AnswerFormat {
  Field source;
  const Json* schema = nullptr;  // Null: any object, or `text`.
  std::optional<TextRule> text;
  std::shared_ptr<const Json> kept;  // Owns `schema`, if the body does not.
};

// From `response_format`, or any other dialect's field for it. Nothing for plain text.
std::optional<AnswerFormat> read_answer_format(const Field& body);

std::shared_ptr<const Constraint> as_constraint(Matcher matcher);

// Compiles `rules`, with `answer` as their schema, into the request. A schema that cannot be
// enforced is blamed on its field: `tools` has one for each of rules.tools.
void constrain(Request& work, ReplyRules rules, const std::optional<AnswerFormat>& answer,
               std::span<const Field> tools, const ServedModel& model);

}  // namespace tessera
