// What the tests of grammars share.
#pragma once

#include <doctest/doctest.h>

#include <nlohmann/json.hpp>

#include "tests/text/tagged_vocabulary.h"
#include "text/grammar/grammar.h"

namespace tessera::grammars {

using doctest::Contains;
using Json = nlohmann::ordered_json;
using Texts = std::initializer_list<std::string_view>;

// With tokens of several characters, which cross the edges of strings, tags and slices.
inline const Tokenizer& tokenizer() {
  static const Tokenizer shared = [] {
    Vocabulary vocabulary = tagged_vocabulary();
    const std::vector<std::string> pieces{"a",  "bc", "Z",  "▁",  "é",  "東",
                                          "😀", "1",  "\"", "\\", "\n", ",",
                                          ":",  "{",  "}",  "</", ">",  "aaaaaaaaaaa"};
    for (const std::string& first : pieces)
      for (const std::string& second : pieces) vocabulary.tokens.push_back(first + second);
    vocabulary.tokens.insert(vocabulary.tokens.end(), {"a", "", "\xE6\x9D", "banned"});
    vocabulary.suppressed = {id_of(vocabulary, "banned")};
    return Tokenizer(std::move(vocabulary));
  }();
  return shared;
}

inline Matcher compile(const ReplyRules& rules) {
  static const GrammarCompiler compiler(tokenizer());
  return compiler.compile(rules);
}

inline std::vector<Token> allowed(Matcher& matcher) {
  std::vector<uint32_t> mask(tokenizer().size() / 32 + 3, ~0U);
  matcher.allow(mask);
  std::vector<Token> tokens;
  for (Token token = 0; token < 32 * std::ssize(mask); ++token)
    if ((mask[token / 32] >> token % 32 & 1) != 0) tokens.push_back(token);
  return tokens;
}

inline bool takes(Matcher& matcher, Token token) {
  try {
    matcher.accept(token);
    return true;
  } catch (const std::invalid_argument&) {
    return false;
  }
}

inline bool is_reply(Matcher matcher, std::string_view text) {
  for (const Token token : tokenizer().encode(text))
    if (!takes(matcher, token)) return false;
  return takes(matcher, *tokenizer().eos());
}

inline void check(const Matcher& matcher, Texts good, Texts bad) {
  for (const std::string_view text : good)
    CHECK_MESSAGE(is_reply(matcher, text), "refused: ", std::string(text));
  for (const std::string_view text : bad)
    CHECK_MESSAGE(!is_reply(matcher, text), "allowed: ", std::string(text));
}

inline std::string repeated(std::string_view text, size_t times) {
  std::string all;
  while (times-- > 0) all += text;
  return all;
}

}  // namespace tessera::grammars
