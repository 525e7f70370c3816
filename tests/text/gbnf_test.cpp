// Answers that a GBNF grammar, a pattern or a list of choices describes.
#include "tests/text/grammars.h"

namespace tessera::grammars {
namespace {

Matcher for_gbnf(std::string source) {
  return compile({.answer_text = TextRule{.sources = {std::move(source)}}});
}

TEST_CASE("a GBNF grammar allows its own texts and no others") {
  check(for_gbnf(R"g(# Sums.
root ::= term (("+" | "-") term)*  # More than one.
term ::= [0-9]+
       | "(" root ")")g"),
        {"1", "12+(3-4)", "((7))"}, {"", "1+", "(1", "1 + 2"});
  check(for_gbnf(R"g(root ::= "a"{2} "b"{1,} "c"{ 0, 2 } "d"?)g"), {"aab", "aabbbccd"},
        {"ab", "aa", "aabccc", "aabdd"});
  check(for_gbnf(R"g(root ::= [^a-y\n] [\u6771\x41-] . "\"\U0001F600")g"), {"z東é\"😀", "é-\n\"😀"},
        {"a-x\"😀", "zBx\"😀"});
  check(for_gbnf("\xEF\xBB\xBFroot ::= my_rule |\r\nmy_rule ::= \"x\"\r\n"), {"x", ""}, {"xx"});
  check(for_gbnf(R"g(root ::= <think> "a" </think>)g"), {"<think>a</think>"}, {"a"});
}

TEST_CASE("a GBNF grammar may repeat what is empty, and be ambiguous") {
  check(for_gbnf(R"g(root ::= (ws "a"?)* ""{20} "b"
ws ::= " "*)g"),
        {"b", " a aa b"}, {"a"});
  check(for_gbnf(R"g(root ::= []* "b" | [])g"), {"b"}, {"", "ab"});
  check(for_gbnf(R"g(root ::= "a" root root | "")g"), {"", repeated("a", 40)}, {"b"});
}

TEST_CASE("a GBNF grammar that cannot be followed is refused with the reason") {
  std::string doubling = "root ::= r0\nr40 ::= \"a\"\n", chain = "root ::= r0\nr9000 ::= \"a\"\n";
  for (int i = 0; i < 40; ++i)
    doubling += fmt::format("r{0} ::= r{1} \"x\" | r{1} \"y\"\n", i, i + 1);
  for (int i = 0; i < 9000; ++i) chain += fmt::format("r{} ::= r{}\n", i, i + 1);
  for (const auto& [source, words] : std::vector<std::pair<std::string, const char*>>{
           {R"g(start ::= "a")g", "no rule \"root\""},
           {R"g(root ::= other)g", "\"other\" is not defined"},
           {R"g(root ::= "a"? root "b" | "c")g", "\"root\" is left-recursive"},
           {R"g(root ::= "a" root)g", "no text"},
           {R"g(root ::= "a" [])g", "no text"},
           {R"g(root ::= [^\x00-\U0010FFFF])g", "no text"},
           {"root ::= a\na ::= (\"a\"", "line 2: expected )"},
           {R"g(root ::= "\q")g", "unknown escape"},
           {R"g(root ::= [z-a])g", "backwards"},
           {R"g(root ::= "a"{3,2})g", "m at most n"},
           {R"g(root ::= ""{2000000000})g", "too many ways"},
           {R"g(root ::= "a"{2000000000})g", "too complex"},
           {R"g(root ::= <nothing>)g", "not a token"},
           {R"g(root ::= !<think>)g", "negated"},
           {"root ::= " + repeated("(", 100), "nest"},
           {doubling, "too many ways"},
           {chain, "too deeply"}}) {
    const std::string& grammar = source;
    const Contains expected(words);
    CHECK_THROWS_WITH_AS(for_gbnf(grammar), expected, GrammarError);
  }
}

TEST_CASE("a pattern or a choice is the whole answer") {
  check(compile({.answer_text = TextRule{TextRule::Kind::kPattern, {"a+|b\\d"}}}), {"aa", "b1"},
        {"", "ab", "xb1", "b12"});
  check(compile({.answer_text = TextRule{TextRule::Kind::kChoice, {"yes", "y.s"}}}), {"yes", "y.s"},
        {"y", "yas"});
}

}  // namespace
}  // namespace tessera::grammars
