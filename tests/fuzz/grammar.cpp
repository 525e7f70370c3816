// A JSON object is a schema, and any other input a pattern. A random walk through its masks must
// never be stuck, and may end only in JSON, or in a call that the reply parser reads.
#include "text/grammar/grammar.h"

#include <nlohmann/json.hpp>
#include <random>

#include "tests/fuzz/grammar_walk.h"
#include "tests/fuzz/syntaxes.h"
#include "tests/text/tagged_vocabulary.h"
#include "text/reply/parser.h"
#include "text/streaming.h"

namespace tessera::fuzz {
namespace {

using Json = nlohmann::ordered_json;

// The grammar cannot know that a number is too large for the JSON library.
bool is_json(const std::string& text) {
  try {
    return !Json::parse(text).is_discarded();
  } catch (const Json::out_of_range&) {
    return true;
  } catch (const Json::parse_error&) {
    return false;
  }
}

bool is_call(const std::string& reply, const ReplySyntax& syntax, const Json& schema) {
  ReplyParser parser({.syntax = syntax,
                      .start = ReplyStart::kUndecided,
                      .tools = std::make_shared<Json>(Json::object({{"f", schema}})),
                      .enforced = true});
  std::vector<ReplyPart> parts = parser.push(reply);
  for (ReplyPart& part : parser.finish()) append_part(parts, std::move(part));
  std::erase_if(parts,
                [](const ReplyPart& part) { return part.kind == ReplyPart::Kind::kReasoning; });
  return parts.size() == 1 && parts[0].kind == ReplyPart::Kind::kCall && is_json(parts[0].text);
}

}  // namespace

void test_one(std::string_view input) {
  static const Tokenizer tokenizer(tagged_vocabulary());
  static const GrammarCompiler compiler(tokenizer);
  Json schema = Json::parse(input, nullptr, false);
  if (!schema.is_object()) schema = {{"type", "string"}, {"pattern", to_valid_utf8(input)}};

  std::minstd_rand random(std::hash<std::string_view>()(input));
  ReplyRules rules{.answer_schema = &schema};
  if (schema.contains("properties") && random() % 2 == 0)
    rules = {.syntax = kSyntaxes[random() % std::size(kSyntaxes)],
             .tools = {{"f", &schema, random() % 2 == 0}},
             .must_call = true,
             .parallel_calls = false};
  if (rules.syntax.harmony) rules.start = ReplyStart::kUndecided;  // A call needs its header.
  std::optional<Matcher> matcher;
  try {
    matcher = compiler.compile(rules);
  } catch (const GrammarError&) {
    return;
  }
  if (const auto reply = walk(*matcher, tokenizer, random)) {
    const bool valid = rules.must_call ? is_call(*reply, rules.syntax, schema) : is_json(*reply);
    if (!valid) fmt::print(stderr, "The reply: {:?}\n", *reply);
    require(valid);
  }
}

}  // namespace tessera::fuzz
