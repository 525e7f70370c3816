// Structured output: which tokens may come next, so that a reply fits a JSON schema or calls a
// tool.
//
//   const GrammarCompiler compiler(tokenizer);     // Once for each model.
//   Matcher matcher = compiler.compile({.syntax = syntax, .start = start, .answer_schema =
//   &schema}); matcher.allow(mask);  ...sample...  matcher.accept(token);
#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "text/reply/syntax.h"
#include "text/tokenizer/tokenizer.h"

namespace tessera {

namespace grammar {
class Masks;
class TokenIndex;
}  // namespace grammar

// A schema that is invalid, unsupported, too large or impossible to satisfy. The message names the
// keyword at fault, and is meant for the client.
struct GrammarError : std::runtime_error {
  using std::runtime_error::runtime_error;

  std::optional<size_t> tool;  // Whose schema it is, as an index into ReplyRules::tools.
};

struct ToolRule {
  std::string name;
  const nlohmann::ordered_json* parameters = nullptr;  // A JSON schema. Null: it takes none.
  // A strict tool's schema is enforced or refused. Another's is enforced if it can be; if not, its
  // arguments are any object.
  bool strict = false;
};

// An answer that is not JSON.
struct TextRule {
  enum class Kind : uint8_t { kGbnf, kPattern, kChoice };

  Kind kind = Kind::kGbnf;
  std::vector<std::string> sources;  // One grammar, one pattern for the whole text, or the choices.
};

// What a reply may be, after its reasoning:
//
//   tools   must_call   answer_schema
//   none    -           set             JSON
//   some    true        -               calls
//   some    false       null            prose, calls, or prose and then calls
//   some    false       set             JSON or calls
//
// The schemas are only borrowed for the call to `compile`.
struct ReplyRules {
  ReplySyntax syntax;  // It must have `calls` if there are tools.
  ReplyStart start = ReplyStart::kAnswer;
  const nlohmann::ordered_json* answer_schema = nullptr;  // {"type": "object"} for any object.
  std::optional<TextRule> answer_text;                    // In its place.
  std::vector<ToolRule> tools;  // Those that may be called: one, for a named choice.
  bool must_call = false;
  bool parallel_calls = true;
};

// One reply's progress. A copy is cheap and goes its own way. Copies share what they have computed,
// and different threads may use different copies.
class Matcher {
 public:
  // All three throw GrammarError if a grammar proves too ambiguous to follow.
  //
  // Throws std::invalid_argument for a token that `allow` does not allow. After an end token, only
  // end tokens are allowed.
  void accept(Token token);

  // Writes every word: token t is bit t % 32 of word t / 32, and ids past the tokenizer's are
  // banned. End tokens are allowed where the reply is complete, and other control tokens only
  // where the syntax has them. At least one token is allowed.
  void allow(std::span<uint32_t> mask);

  // Up to `most` tokens that spell what must come next, as the tokenizer would. Each is allowed
  // after those before it. End tokens are left out.
  std::vector<Token> forced(int most);

 private:
  friend class GrammarCompiler;
  Matcher(std::shared_ptr<grammar::Masks> masks, int32_t root);

  std::shared_ptr<grammar::Masks> masks_;
  std::shared_ptr<const int32_t> position_;
};

// Immutable: any number of threads may share one, and copies are cheap.
class GrammarCompiler {
 public:
  explicit GrammarCompiler(const Tokenizer& tokenizer);  // Sorts the whole vocabulary.

  // A matcher at the start of the reply. Throws GrammarError.
  Matcher compile(const ReplyRules& rules) const;

 private:
  std::shared_ptr<const grammar::TokenIndex> tokens_;
};

}  // namespace tessera
