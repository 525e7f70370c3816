// What the engine needs of a thinking budget to verify drafts. test_fields.py has its effect.
#include "server/api/chat/reasoning_budget.h"

#include <doctest/doctest.h>

#include <nlohmann/json.hpp>

#include "server/api/chat/structured.h"
#include "tests/text/tagged_vocabulary.h"
#include "text/reply/harmony.h"

namespace tessera {
namespace {

using Tokens = std::vector<Token>;

const Tokenizer& tokenizer() {
  static const Tokenizer shared(tagged_vocabulary());
  return shared;
}

// Three tokens of reasoning, then "Go" and the closing tag. `schema` is optional.
std::unique_ptr<Constraint> budget(const Json* schema = nullptr) {
  GenerationRequest request;
  request.format = {.syntax = {"<think>", "</think>"},
                    .start = ReplyStart::kReasoning,
                    .enforced = schema != nullptr};
  if (schema != nullptr)
    request.work.constraint = as_constraint(GrammarCompiler(tokenizer())
                                                .compile({.syntax = request.format.syntax,
                                                          .start = request.format.start,
                                                          .answer_schema = schema}));
  const Json body = {{"reasoning_budget_tokens", 3}, {"reasoning_budget_message", "Go"}};
  limit_reasoning(Field::of(body), {}, tokenizer(), request);
  return request.work.constraint->clone();
}

bool allows(Constraint& constraint, Token token) {
  std::vector<uint32_t> mask(mask_words(tokenizer().size()));
  constraint.allow(mask);
  return (mask[token / 32] >> token % 32 & 1) != 0;
}

void write(Constraint& constraint, const Tokens& tokens) {
  for (const Token token : tokens) {
    REQUIRE(allows(constraint, token));
    constraint.accept(token);
  }
}

TEST_CASE("a budget's clone goes on from where it was made, and goes its own way") {
  const Json schema = {{"const", "yes"}};
  for (const Json* answer : {static_cast<const Json*>(nullptr), &schema}) {
    const auto original = budget(answer);
    write(*original, {'a', 'b'});
    const auto clone = original->clone();
    write(*clone, {'c'});
    CHECK(!allows(*clone, 'd'));
    write(*clone, tokenizer().encode("Go</think>"));
    CHECK(allows(*clone->clone(), 'x') == (answer == nullptr));
    write(*original, {'d', 'G'});
  }
}

TEST_CASE("a budget forces its ending, and then what its grammar does") {
  const auto plain = budget();
  write(*plain, {'a', 'b'});
  CHECK(plain->forced(8).empty());
  write(*plain, {'c'});
  CHECK(plain->forced(8) == tokenizer().encode("Go</think>"));
  CHECK(plain->forced(1) == Tokens{'G'});
  write(*plain, {'G'});
  CHECK(plain->forced(8) == tokenizer().encode("o</think>"));
  write(*plain, plain->forced(8));
  CHECK(plain->forced(8).empty());

  const Json schema = {{"const", "yes"}};
  const auto structured = budget(&schema);
  write(*structured, {'a', 'b', 0xC3});
  CHECK(structured->forced(8).empty());  // The rest of the character comes first.
  write(*structured, {0xA9});
  CHECK(structured->forced(8) == tokenizer().encode("Go</think>"));
  write(*structured, tokenizer().encode("Go</think>\""));
  CHECK(structured->forced(8) == tokenizer().encode("yes\""));
}

TEST_CASE("in harmony a budget opens the answer too, unless a call may come") {
  for (const bool tools : {false, true}) {
    GenerationRequest request;
    request.format = {.syntax = harmony::kSyntax, .start = ReplyStart::kUndecided};
    if (!tools) request.format.syntax.calls = nullptr;
    const Tokens reasoning = tokenizer().encode("<|channel|>analysis<|message|>Hm");
    const Json body = {{"reasoning_budget_tokens", reasoning.size()}};
    limit_reasoning(Field::of(body), {}, tokenizer(), request);
    const auto limited = request.work.constraint->clone();
    write(*limited, reasoning);
    for (const Token token : tokenizer().encode(
             tools ? "<|end|>" : "<|end|><|start|>assistant<|channel|>final<|message|>")) {
      CHECK(limited->forced(1) == Tokens{token});
      write(*limited, {token});
    }
    CHECK(allows(*limited, 'x'));
  }
}

}  // namespace
}  // namespace tessera
