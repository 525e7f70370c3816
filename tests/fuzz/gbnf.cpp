// The input is a GBNF grammar. It is refused, or a random walk through its masks is never stuck.
#include "tests/fuzz/grammar_walk.h"
#include "tests/text/tagged_vocabulary.h"
#include "text/streaming.h"

namespace tessera::fuzz {

void test_one(std::string_view input) {
  static const Tokenizer tokenizer(tagged_vocabulary());
  static const GrammarCompiler compiler(tokenizer);
  std::minstd_rand random(std::hash<std::string_view>()(input));
  try {
    walk(compiler.compile({.answer_text = TextRule{.sources = {to_valid_utf8(input)}}}), tokenizer,
         random);
  } catch (const GrammarError& error) {
    require(to_valid_utf8(error.what()) == error.what());
  }
}

}  // namespace tessera::fuzz
