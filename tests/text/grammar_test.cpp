// What grammars allow and refuse. test_structured.py checks random samples against a validator.
#include <fmt/ranges.h>

#include <random>
#include <set>

#include "tests/text/grammars.h"
#include "text/reply/syntaxes.h"

namespace tessera::grammars {
namespace {

using grammars::check;

Matcher for_schema(std::string_view schema) {
  const Json parsed = Json::parse(schema);
  return compile({.answer_schema = &parsed});
}

void check(const std::string& schema, Texts good, Texts bad) {
  CAPTURE(schema);
  check(for_schema(schema), good, bad);
}

const Json kLamp = Json::parse(R"({"type": "object", "required": ["room"], "properties": {
    "room": {"type": "string", "maxLength": 30}, "levels": {"items": {"type": "integer"}}}})");

ReplyRules calling(const CallSyntax& calls) {
  const bool gemma = calls.form == ArgumentForm::kGemma;
  return {.syntax = {gemma ? "<|channel>thought" : "<think>", gemma ? "<channel|>" : "</think>",
                     &calls},
          .tools = {{"lamp", &kLamp, true}, {"stop", nullptr, true}},
          .must_call = true};
}

// A call of `f`, from its arguments' names and their values in JSON.
using Arguments = std::vector<std::pair<std::string, std::string>>;
std::string call_text(const CallSyntax& calls, const Arguments& arguments) {
  const ArgumentTags& tags = calls.tags;
  const bool tagged = calls.form == ArgumentForm::kTagged;
  const bool python = calls.form == ArgumentForm::kPython;
  const std::string_view quote = calls.form == ArgumentForm::kJson ? "\"" : "";
  std::vector<std::string> parts;
  for (const auto& [key, value] : arguments)
    parts.push_back(tagged ? fmt::format("{}{}{}{}{}", tags.before_key, key, tags.before_json,
                                         value, tags.after_value)
                           : fmt::format("{0}{1}{0}{2}{3}", quote, key, python ? '=' : ':', value));
  std::string list = fmt::format("{}", fmt::join(parts, tagged ? "" : ","));
  if (!tagged) list = python ? "(" + list + ")" : "{" + list + "}";
  return fmt::format("{}{}f{}{}{}{}", calls.before_calls, calls.before_name, calls.after_name, list,
                     calls.after_arguments, calls.after_calls);
}

Matcher for_tool(const CallSyntax& calls, const Json& parameters) {
  ReplyRules rules = calling(calls);
  rules.tools = {{"f", &parameters, true}};
  rules.parallel_calls = false;
  return compile(rules);
}

// Every reply that a finite grammar allows, less those with white space. No prefix may be stuck.
void collect_replies(Matcher matcher, const std::string& prefix, std::set<std::string>& replies) {
  const std::vector<Token> tokens = allowed(matcher);
  REQUIRE_MESSAGE(!tokens.empty(), "a dead end after ", prefix);
  for (const Token token : tokens) {
    if (token == *tokenizer().eos()) replies.insert(prefix);
    if (token <= ' ' || token > 0xFF) continue;
    Matcher next = matcher;
    next.accept(token);
    collect_replies(next, prefix + static_cast<char>(token), replies);
  }
}

// Every sequence of up to `max` of the items, with repeats.
std::vector<std::vector<std::string>> sequences(const std::vector<std::string>& items, size_t max) {
  std::vector<std::vector<std::string>> all{{}};
  for (size_t shorter = 0; all[shorter].size() < max; ++shorter) {
    for (const std::string& item : items) {
      std::vector<std::string> longer = all[shorter];
      longer.push_back(item);
      all.push_back(std::move(longer));
    }
  }
  return all;
}

bool are_distinct(const std::vector<std::string>& items) {
  return std::set(items.begin(), items.end()).size() == items.size();
}

TEST_CASE("any JSON object is allowed, as models write it") {
  check(R"({"type": "object"})",
        {"{}", R"({"a":[1,-2.5e-3,true,null,{"":"x"}]})", "{\n  \"a\": [\n\t1\n  ]\n}",
         R"({"é😀": "\"\\\/\n\u0000\u00E9\ud83d\ude00"})"},
        {"", "[]", "{", "{} ", R"({"a":01})", R"({"a":1,})", "{\"a\":\"\n\"}", R"({"a":"\ud83d"})",
         R"({"a":"\x"})", R"({"a":"<|im_end|>"})", R"({"a":"<|turn>"})", "{  \"a\":1}",
         "{\n\n\"a\":1}", "{\n" + repeated(" ", 21) + "\"a\":1}",
         "{\"a\":" + repeated("1", 21) + "}"});
}

TEST_CASE("bounds and divisors admit exactly the numbers that meet them") {
  std::mt19937 random(1);
  for (int trial = 0; trial < 24; ++trial) {  // In hundredths.
    const int low = static_cast<int>(random() % 2400) - 1500;
    const int high = low + 400 + static_cast<int>(random() % 1200);
    const bool integer = trial % 2 == 1, open = trial % 4 >= 2;
    const int step = trial % 3 != 0 ? 1 : integer ? 300 : 35;
    Json schema = {{"type", integer ? "integer" : "number"},
                   {open ? "exclusiveMinimum" : "minimum", low / 100.0},
                   {open ? "exclusiveMaximum" : "maximum", high / 100.0}};
    if (step > 1) schema["multipleOf"] = step / 100.0;
    CAPTURE(schema.dump());
    const Matcher matcher = compile({.answer_schema = &schema});
    std::vector<int> values{low - 1, low, low + 1, high - 1, high, high + 1, -100'000, 100'000};
    for (int value = -1600; value < 2600; value += 25) values.push_back(value);
    for (const int value : values) {
      const bool within = open ? low < value && value < high : low <= value && value <= high;
      const bool valid = within && value % step == 0 && (!integer || value % 100 == 0);
      const std::string text = fmt::format("{}", value / 100.0);
      CHECK_MESSAGE(is_reply(matcher, text) == valid, text);
    }
  }
  check(R"({"type": "integer", "minimum": -9223372036854775808, "maximum": 18446744073709551615})",
        {"-9223372036854775808", "18446744073709551615"},
        {"-9223372036854775809", "18446744073709551616"});
  check(R"({"exclusiveMinimum": 0, "exclusiveMaximum": 1})", {"0.50"},
        {"-0", "0.0", "0.99999999999999999"});
}

TEST_CASE("patterns, formats and lengths hold together") {
  check(R"({"minLength": 2, "maxLength": 3})", {R"("😀\n")", R"("abc")"},
        {R"("😀")", R"("\ud83d\ude00")", R"("abcd")"});
  check(R"({"pattern": "b+c"})", {R"("abbcd")"}, {R"("ac")"});
  check(R"({"pattern": "^a|b$"})", {R"("ax")", R"("xb")"}, {R"("xa")", R"("bx")", R"("")"});
  check(R"({"pattern": "^(?=.*\\d)(?!x)[\\w-]{2,}?$", "maxLength": 3})", {R"("a-1")"},
        {R"("abc")", R"("x1")", R"("1")", R"("abc1")", R"("1.")"});
  check(R"({"pattern": "^(?<n>[^\\s\\x41-\\u0043]){a}\\u{1F600}$"})", {R"("D{a}😀")"},
        {R"("B{a}😀")", R"(" {a}😀")"});
  check(R"({"format": "date"})", {R"("2024-02-29")", R"("2000-02-29")", R"("1999-12-31")"},
        {R"("1900-02-29")", R"("2023-04-31")", R"("2023-13-01")"});
  check(R"({"format": "date-time"})", {R"("2024-01-02T03:04:05.678+01:00")"},
        {R"("2024-01-02T03:04:05")"});
  check(R"({"format": "duration"})", {R"("P1Y2M3DT4H5M6S")", R"("PT20M")", R"("P2W")"},
        {R"("P")", R"("P1H")"});
  check(R"({"format": "email"})", {R"("a.b+c@mail.example.com")"},
        {R"("a..b@example.com")", R"("a@b")"});
  check(R"({"format": "uri"})", {R"("https://example.com:80/a%20b?c=d#e")", R"("urn:isbn:1")"},
        {R"("example.com")", R"("http://example.com/a b")"});
  check(R"({"format": "ipv6"})", {R"("::")", R"("2001:db8::1")"}, {R"("1::2::3")", R"("1:2:3")"});
}

TEST_CASE("objects and arrays have every shape that their keywords leave") {
  check(R"({"properties": {"a": {}, "b": {}, "c": {}}, "required": ["b"]})",
        {R"({"b":1})", R"({"a":1,"b":1})", R"({"b":1,"c":1})", R"({"a":1,"b":1,"c":1})"},
        {"{}", R"({"a":1})", R"({,"b":1})", R"({"b":1,"b":1})", R"({"b":1,"d":1})"});
  check(R"({"properties": {"é": {"const": 1}}, "additionalProperties": true, "maxProperties": 2})",
        {"{}", R"({"é":1,"éé":2})", R"({"x":1,"y":2})"},
        {R"({"é":2})", R"({"\u00e9":2})", R"({"é":1,"x":1,"y":2})"});
  check(R"({"prefixItems": [{"const": 1}], "items": {"const": 2}, "minItems": 2, "maxItems": 3})",
        {"[1,2]", "[1, 2, 2]"}, {"[]", "[1]", "[2,2]", "[1,2,2,2]"});
  check(R"({"type": "array", "maxItems": 2000000000})", {"[]", "[[],1]"}, {"[,]"});
  check(R"({"anyOf": [{"type": "null"}, {"minimum": 2, "maximum": 1}], "x-note": 1})", {"null"},
        {"1"});
}

TEST_CASE("an unknown format constrains nothing") {
  check(R"({"type": "string", "format": "postcode", "maxLength": 3})", {R"("")", R"("a b")"},
        {"1", R"("abcd")"});
  check(R"({"format": "postcode", "enum": ["x"]})", {R"("x")"}, {R"("y")"});
  check(R"({"type": "integer", "format": "int32"})", {"-1", "4294967296"}, {"1.5", R"("1")"});
  check(R"({"format": "double", "minimum": 0})", {"1.5"}, {"-1", R"("1")"});
  check(R"({"format": "int64"})", {"1"}, {});
}

TEST_CASE("unique items are exactly the arrangements of their values, with no dead end") {
  const std::vector<std::string> values{R"("a")", R"("ab")", "1", "12"};
  for (size_t min = 0; min <= 4; ++min) {
    for (size_t max = min; max <= 5; ++max) {
      const std::string schema = fmt::format(
          R"({{"uniqueItems": true, "items": {{"enum": [{}]}}, "minItems": {}, "maxItems": {}}})",
          fmt::join(values, ","), min, max);
      CAPTURE(schema);
      std::set<std::string> expected, replies;
      for (const auto& items : sequences(values, std::min(max, values.size())))
        if (items.size() >= min && are_distinct(items))
          expected.insert(fmt::format("[{}]", fmt::join(items, ",")));
      collect_replies(for_schema(schema), "", replies);
      CHECK(replies == expected);
    }
  }
}

TEST_CASE("unique items may be listed in any way, and equal values count as one") {
  check(R"({"uniqueItems": true, "$defs": {"e": {"enum": ["a", 2.0, 9]}}, "items": {"anyOf": [
            {"$ref": "#/$defs/e"}, {"const": "a"}, {"type": ["boolean", "null"]},
            {"type": "integer", "exclusiveMinimum": -4, "maximum": 4, "multipleOf": 2}]}})",
        {"[]", R"([null, "a", false, 9, -2, true, 0, 4, 2.0])", "[\n  0,\n  9\n]"},
        {R"(["a","a"])", "[2.0,2]", "[true,true]", "[null,0,null]", "[-4]", "[1]", "[0,]"});
  check(R"({"uniqueItems": true, "items": {"enum": [{"a": 1, "b": 2}, {"b": 2, "a": 1}, [1]]}})",
        {R"([[1],{"a":1,"b":2}])"}, {R"([{"a":1,"b":2},{"b":2,"a":1}])", "[[1],[ 1]]"});
  check(R"({"items": {"uniqueItems": true, "items": {"type": "boolean"}}})",
        {"[[true,false],[true,false]]"}, {"[[true],[false,false]]"});
  check(R"({"uniqueItems": true, "items": false})", {"[]"}, {"[1]"});
  check(R"({"uniqueItems": true, "maxItems": 1})", {R"(["any"])"}, {"[1,2]"});
  check(R"({"uniqueItems": false})", {"[1,1]"}, {});
}

TEST_CASE("hundreds of unique items can all be written, in any order") {
  std::vector<std::string> values(300);
  for (int i = 0; i < 300; ++i) values[i] = fmt::format(R"("zone/{}")", i);
  const Matcher matcher = for_schema(
      fmt::format(R"({{"uniqueItems": true, "items": {{"enum": [{}]}}, "minItems": 300}})",
                  fmt::join(values, ",")));
  std::shuffle(values.begin(), values.end(), std::mt19937(1));
  const auto list = [&] { return fmt::format("[{}]", fmt::join(values, ",")); };
  CHECK(is_reply(matcher, list()));
  values.back() = values.front();
  CHECK(!is_reply(matcher, list()));
  values.pop_back();
  CHECK(!is_reply(matcher, list()));
}

TEST_CASE("a oneOf may have as many constants as an enum") {
  Json branches = Json::array({{{"type", "null"}}}), values = Json::array();
  for (int i = 0; i < 10'000; ++i) {
    values.push_back(fmt::format("code-{}", i));
    branches.push_back({{"const", values.back()}, {"title", "Title"}, {"description", "Text"}});
  }
  const Json parameters = {{"properties", {{"a", {{"oneOf", branches}}}}}};
  check(for_tool(kQwenXmlCalls, parameters), {call_text(kQwenXmlCalls, {{"a", "code-5000"}})},
        {call_text(kQwenXmlCalls, {{"a", "code-"}})});
  const Json schema = {{"oneOf", branches}, {"enum", values}};
  check(compile({.answer_schema = &schema}), {R"("code-0")", R"("code-9999")"},
        {R"("code-10000")", "null"});
  check(R"({"oneOf": [{"const": [1]}, {"const": [2]}, {"enum": ["a", "b"]}, {"type": "integer"}]})",
        {"[1]", "[2]", R"("b")", "3"}, {"[3]", R"("c")"});
}

TEST_CASE("an answer keeps the schema's order of keys") {
  check(R"({"properties": {"reason": {}, "answer": {}}})", {R"({"reason":1,"answer":1})"},
        {R"({"answer":1,"reason":1})"});
}

TEST_CASE("arguments come in any order, each at most once, with all that are required") {
  const Json parameters = Json::parse(R"({"required": ["b"], "properties": {
      "a": {"const": 1}, "ab": {"const": 1}, "b": {"const": 1}}})");
  for (const CallSyntax* calls : kCallSyntaxes) {
    // This vocabulary takes that character for a space.
    if (calls->trigger.find("▁") != std::string_view::npos) continue;
    const Matcher matcher = for_tool(*calls, parameters);
    for (const auto& names : sequences({"a", "ab", "b"}, 3)) {
      Arguments arguments;
      for (const std::string& name : names) arguments.emplace_back(name, "1");
      const std::string text = call_text(*calls, arguments);
      const bool valid = are_distinct(names) && std::ranges::count(names, "b") == 1;
      CHECK_MESSAGE(is_reply(matcher, text) == valid, text);
    }
  }
}

TEST_CASE("a tool may have hundreds of optional arguments") {
  Json parameters = {{"required", {"option_7"}}};
  Arguments arguments;
  for (int i = 0; i < 200; ++i) {
    arguments.emplace_back(fmt::format("option_{}", i), "true");
    parameters["properties"][arguments.back().first] = {{"type", "boolean"}};
  }
  std::shuffle(arguments.begin(), arguments.end(), std::mt19937(1));
  Arguments twice = arguments;
  twice.push_back(arguments.front());
  for (const CallSyntax* calls : {&kLlamaCalls, &kGemmaCalls, &kQwenXmlCalls})
    check(for_tool(*calls, parameters), {call_text(*calls, arguments)}, {call_text(*calls, twice)});
}

TEST_CASE("arguments in any order leave room for what must still come") {
  // `loop` can have no value, and "x" is the one unnamed key, which counts once towards a minimum.
  Json parameters = Json::parse(R"({"required": ["b"], "additionalProperties": false,
      "patternProperties": {"^x$": {"const": 1}},
      "properties": {"a": {"const": 1}, "b": {"const": 1}, "loop": {"$ref": "#/$defs/loop"}},
      "$defs": {"loop": {"required": ["in"], "properties": {"in": {"$ref": "#/$defs/loop"}}}}})");
  constexpr CallSyntax kBare{.form = ArgumentForm::kGemma};
  for (size_t min = 0; min <= 3; ++min) {
    for (size_t max = std::max<size_t>(min, 1); max <= 4; ++max) {
      parameters.update({{"minProperties", min}, {"maxProperties", max}});
      CAPTURE(parameters.dump());
      std::set<std::string> expected, replies;
      for (const auto& members : sequences({"a:1", "b:1", "x:1"}, max))
        if (std::ranges::count(members, "a:1") <= 1 && std::ranges::count(members, "b:1") == 1 &&
            std::set(members.begin(), members.end()).size() >= min)
          expected.insert(fmt::format("f{{{}}}", fmt::join(members, ",")));
      collect_replies(for_tool(kBare, parameters), "", replies);
      CHECK(replies == expected);
    }
  }
  parameters["minProperties"] = 4;
  CHECK_THROWS_AS(for_tool(kBare, parameters), GrammarError);
  parameters.update({{"minProperties", 0}, {"required", {"loop"}}});
  CHECK_THROWS_AS(for_tool(kBare, parameters), GrammarError);
}

TEST_CASE("each object inside a call has its own order") {
  const Json tree = Json::parse(R"({"properties": {"a": {"const": 1}, "in": {"$ref": "#"}}})");
  const auto call = [](const char* inner) {
    return call_text(kGemmaCalls, {{"in", inner}, {"a", "1"}});
  };
  check(for_tool(kGemmaCalls, tree), {call("{in:{a:1},a:1}"), call("{a:1,in:{}}")},
        {call("{a:1,in:{},a:1}")});
}

TEST_CASE("an ambiguous recursion does not double with each level") {
  const std::string deep = repeated("[", 200) + "0" + repeated(",1],2]", 100);
  check(R"({"anyOf": [{"const": 0}, {"prefixItems": [{"$ref": "#"}, {"const": 1}]},
                      {"prefixItems": [{"$ref": "#"}, {"const": 2}]}]})",
        {deep}, {deep + "]"});
}

TEST_CASE("each family calls in its own syntax") {
  check(compile(calling(kQwenJsonCalls)),
        {"<tool_call>\n{\"name\": \"lamp\", \"arguments\": {\"room\": \"hall\", \"levels\": [1, "
         "2]}}\n"
         "</tool_call>\n<tool_call>\n{\"name\": \"stop\", \"arguments\": {}}\n</tool_call>"},
        {"", "Hello", "<tool_call>\n{\"name\": \"lamp\", \"arguments\": {}}\n</tool_call>",
         "<tool_call>\n{\"name\": \"fan\", \"arguments\": {}}\n</tool_call>"});
  check(compile(calling(kQwenXmlCalls)),
        {"<tool_call>\n<function=lamp>\n<parameter=room>\n\"a\"\n<b>\n</parameter>\n"
         "<parameter=levels>\n[1, 2]\n</parameter>\n</function>\n</tool_call>"},
        {"<tool_call>\n<function=lamp>\n</function>\n</tool_call>",
         "<tool_call>\n<function=lamp>\n<parameter=room>\n</parameter>\n</parameter>\n</"
         "function>\n</tool_call>"});
  check(compile(calling(kLlamaCalls)), {R"({"name": "lamp", "parameters": {"room": "hall"}})"},
        {repeated(R"({"name": "stop", "parameters": {}})", 2)});
  check(compile(calling(kGemmaCalls)),
        {R"(<|tool_call>call:lamp{levels:[1,2],room:<|"|>a "b" \<|"|>}<tool_call|>)"},
        {R"(<|tool_call>call:lamp{room:"a"}<tool_call|>)",
         R"(<|tool_call>call:lamp{room:<|"|><|tool_call><|"|>}<tool_call|>)"});
  const auto python = [](const char* list) {
    return fmt::format("<|tool_call_start|>[{}]<|tool_call_end|>", list);
  };
  check(compile(calling(kLfm2Calls)), {python(R"(lamp(levels=[1, 2], room="a"), stop())")},
        {python("lamp()"), python(R"(lamp("a"))"), python(R"(lamp(room="a", room="a"))")});
  const Json flag = Json::parse(R"({"properties": {"b": {"type": ["boolean", "null"]}}})");
  check(for_tool(kLfm2Calls, flag),
        {python("f(b=True)"), python("f(b=None)"), python("f(b=false)")}, {python("f(b=1)")});
  const auto minicpm = [](const std::string& room) {
    return R"(<function name="lamp"><param name="room">)" + room + "</param></function>";
  };
  check(compile(calling(kMiniCpmCalls)),
        {minicpm("a"), minicpm("<![CDATA[" + repeated("<", 30) + "]]>")},
        {minicpm("<![CDATA[a"), minicpm("<![CDATA[" + repeated("<", 31) + "]]>")});
  const auto dsml = [](const char* is_string) {
    return fmt::format(
        "\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"lamp\">\n<｜DSML｜parameter "
        "name=\"room\" "
        "string=\"{}\">12</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
        is_string);
  };
  check(compile(calling(kDsmlCalls)), {dsml("true")}, {dsml("false")});
}

TEST_CASE("reasoning and prose are free, up to the tag that ends them") {
  const std::string call = "<|tool_call>call:stop{}<tool_call|>";
  ReplyRules rules = calling(kGemmaCalls);
  rules.start = ReplyStart::kUndecided;
  check(compile(rules), {call, call + call, "<|channel>thought\n{ <hm>\n<channel|>" + call},
        {"Sure. " + call, "<|channel>thought\n", "<|channel>thought\n<channel|>"});
  rules.must_call = rules.parallel_calls = false;
  check(compile(rules), {"", "No <b>", "Sure. " + call},
        {call + call, call + "Done", "<|tool_call>call:lamp{}<tool_call|>"});

  const Json flag = {{"type", "boolean"}};
  rules = calling(kQwenJsonCalls);
  rules.start = ReplyStart::kReasoning;
  rules.must_call = false;
  check(compile(rules), {"hm</think>\n\nNo"}, {"hm", "hm</think><tool_call>no"});
  rules.answer_schema = &flag;
  check(compile(rules),
        {"hm</think>\n\ntrue",
         "</think><tool_call>\n{\"name\": \"stop\", \"arguments\": {}}\n</tool_call>"},
        {"true", "hm</think>No", "</think></think>true"});

  rules = calling(kLlamaCalls);
  rules.must_call = false;
  check(compile(rules), {"Try {}", R"({"name": "stop", "parameters": {}})"},
        {R"( {"name": "fan"})"});
}

TEST_CASE("a mask has exactly the tokens that are accepted, and never none") {
  const Json strings = Json::parse(R"({"prefixItems": [{"maxLength": 7}, {"maxLength": 25},
      {"pattern": "^[a-z]{3,13}$"}, {"pattern": "^[a-zA-Z ]*1$"}, {"type": "object"}], "minItems": 5})");
  ReplyRules prose = calling(kDsmlCalls);
  prose.must_call = false;
  std::mt19937 random(1);
  for (Matcher matcher : {compile({.answer_schema = &strings}), compile(prose),
                          compile(calling(kGemmaCalls)), compile(calling(kQwenXmlCalls))}) {
    for (int step = 0; step < 70; ++step) {
      std::vector<Token> accepted;
      for (Token token = 0; token < tokenizer().size(); ++token)
        if (Matcher copy = matcher; takes(copy, token)) accepted.push_back(token);
      REQUIRE(!accepted.empty());
      REQUIRE(allowed(matcher) == accepted);
      CHECK(accepted.back() != tokenizer().suppressed_tokens()[0]);
      matcher.accept(accepted[random() % accepted.size()]);
    }
  }
}

TEST_CASE("a long string is counted to its last character, and then only the end may come") {
  Matcher matcher = for_schema(R"({"maxLength": 3000})");
  matcher.accept('"');
  for (int length = 0; length < 3000; ++length) {
    if (length % 10 == 0) REQUIRE(allowed(matcher).size() > 200);
    matcher.accept('a');
  }
  CHECK(allowed(matcher) == std::vector<Token>{'"'});
  matcher.accept('"');
  CHECK(allowed(matcher) == tokenizer().end_tokens());
  matcher.accept(*tokenizer().eos());
  CHECK(allowed(matcher) == tokenizer().end_tokens());
}

TEST_CASE("matchers keep their places and their written arguments when caches are dropped") {
  const Json parameters =
      Json::parse(R"({"properties": {"a": {}, "b": {}, "text": {"maxLength": 100000}}})");
  const Matcher start = for_tool(kLlamaCalls, parameters);
  const auto after = [](Matcher matcher, const std::string& text) {
    for (const uint8_t byte : text) matcher.accept(byte);
    return matcher;
  };
  const std::string opening = R"({"name": "f", "parameters": {)";
  const Matcher early = after(start, opening + R"("b":1,)");
  // Each character of a counted string is a new state.
  Matcher late = after(start, opening + R"("a":1,"text":")" + repeated("x", 9000));
  REQUIRE(!allowed(late).empty());
  check(late, {R"(","b":1}})"}, {R"(","a":1}})", R"(","text":""}})"});
  check(early, {R"("a":1,"text":""}})"}, {R"("b":1}})"});
  check(start, {opening + R"("b":1,"a":1}})"}, {});
}

TEST_CASE("what cannot be enforced is refused by its keyword") {
  const auto refuses = [](const std::string& schema, const std::string& keyword) {
    CAPTURE(schema);
    CHECK_THROWS_WITH_AS(for_schema(schema), Contains(("'" + keyword + "'").c_str()), GrammarError);
  };
  // The first keyword is at fault.
  for (const char* schema :
       {R"({"type": "colour"})",
        R"({"not": {"type": "null"}})",
        R"({"if": {}})",
        R"({"uniqueItems": true})",
        R"({"contains": {}})",
        R"({"dependentRequired": {}})",
        R"({"unevaluatedProperties": false})",
        R"({"uniqueItems": 1})",
        R"({"uniqueItems": true, "items": {"type": "string"}})",
        R"({"uniqueItems": true, "items": {"minimum": 0, "maximum": 1}})",
        R"({"uniqueItems": true, "items": {"type": "integer", "minimum": 0}})",
        R"({"uniqueItems": true, "prefixItems": [{"const": 1}, {"const": 1}]})",
        R"({"minItems": 2, "uniqueItems": true, "items": {"enum": [1, 1.0]}})",
        R"({"oneOf": [{"const": 1}, {"enum": [2, 1.0]}]})",
        R"({"oneOf": [{"const": "a"}, {"type": "string"}]})",
        R"({"oneOf": [{"const": {"a": 1, "b": 2}}, {"const": {"b": 2, "a": 1}}]})",
        R"({"required": true})",
        R"({"maxLength": -1})",
        R"({"multipleOf": 0})",
        R"({"properties": {"a": 1}})",
        R"({"$ref": "#/$defs/missing"})",
        R"({"$ref": "other.json"})",
        R"({"$ref": "#"})",
        R"({"pattern": "(a"})",
        R"({"pattern": "[b-a]"})",
        R"({"pattern": "(a)\\1"})",
        R"x({"pattern": "a(?=b)"})x",
        R"({"pattern": "\\p{L}"})",
        R"({"minProperties": 2})",
        R"({"oneOf": [{"type": "integer"}, {"minimum": 1}]})",
        R"({"minItems": 1, "const": []})",
        R"({"minimum": 2, "maximum": 1})",
        R"({"minLength": 2, "maxLength": 1})",
        R"({"enum": []})",
        R"({"required": ["a"], "properties": {"a": {"$ref": "#"}}})",
        R"({"pattern": "a[ab]{30}$"})",
        R"({"pattern": "((a{999}){999}){999}"})",
        R"({"minItems": 1000000000})",
        R"({"multipleOf": 1000000007})"})
    refuses(schema, Json::parse(schema).begin().key());
  refuses(R"({"items": {"properties": {"a": {"uniqueItems": true}}}})", "uniqueItems");
  refuses(R"({"allOf": [)" + repeated(R"({"anyOf": [{}, {}]},)", 40) + "{}]}", "anyOf");
}

std::string forced_after(Matcher matcher, std::string_view text, int most = 100) {
  for (const Token token : tokenizer().encode(text)) matcher.accept(token);
  return tokenizer().decode(matcher.forced(most));
}

TEST_CASE("forced text runs to the next choice, in the tokenizer's spelling") {
  const Matcher lamp = for_schema(R"({"type": "object", "additionalProperties": false,
      "required": ["abc é"], "properties": {"abc é": {"enum": ["aa東", "aa杯", "Z"]}}})");
  CHECK(forced_after(lamp, "") == "{");
  CHECK(forced_after(lamp, "{") == "");  // White space may come.
  CHECK(forced_after(lamp, R"({")") == R"(abc é":)");
  CHECK(forced_after(lamp, R"({"abc é":"Z)") == "\"");
  CHECK(forced_after(lamp, R"({"abc é":"a)") == "a");  // The two characters share two bytes.
  CHECK(forced_after(lamp, R"({"abc é":"Z"})") == "");

  Matcher constant = for_schema(R"({"const": "aZ1 aa"})");
  const std::vector<Token> spelled = tokenizer().encode(R"("aZ1 aa")");
  CHECK(constant.forced(100) == spelled);
  CHECK(constant.forced(2) == std::vector(spelled.begin(), spelled.begin() + 2));
  CHECK(constant.forced(0).empty());
  CHECK(for_schema(R"({"const": ")" + repeated("ab", 5000) + R"("})").forced(15).size() == 15);
}

TEST_CASE("a call's markup is forced, with its control tokens") {
  ReplyRules rules = calling(kGemmaCalls);
  rules.tools.pop_back();
  Matcher matcher = compile(rules);
  matcher.accept(tokenizer().encode("<|tool_call>").front());
  CHECK(matcher.forced(100) == tokenizer().encode("call:lamp{"));
  for (const Token token : tokenizer().encode("call:lamp{r")) matcher.accept(token);
  CHECK(matcher.forced(100) == tokenizer().encode("oom:<|\"|>"));
}

TEST_CASE("forced tokens are allowed in turn, wherever a reply stands") {
  std::mt19937 random(1);
  for (const CallSyntax* calls : kCallSyntaxes) {
    size_t forced = 0;
    for (int reply = 0; reply < 4; ++reply) {
      Matcher matcher = compile(calling(*calls));
      for (int step = 0; step < 150; ++step) {
        Matcher ahead = matcher;
        for (const Token token : matcher.forced(4)) {
          REQUIRE(std::ranges::binary_search(allowed(ahead), token));
          ahead.accept(token);
          ++forced;
        }
        const std::vector<Token> tokens = allowed(matcher);
        matcher.accept(tokens[random() % tokens.size()]);
      }
    }
    CHECK(forced > 0);
  }
}

TEST_CASE("only a strict tool's schema is refused") {
  const Json unique = Json::parse(R"({"properties": {"a": {"uniqueItems": true}}})");
  ReplyRules rules = calling(kLlamaCalls);
  rules.tools.push_back({"set", &unique, false});
  check(compile(rules), {R"({"name": "set", "parameters": {"b": 1}})"},
        {R"({"name": "set", "parameters": 1})"});
  rules.tools.back().strict = true;
  std::optional<size_t> culprit;
  try {
    compile(rules);
  } catch (const GrammarError& error) {
    culprit = error.tool;
  }
  CHECK(culprit == 2);
}

}  // namespace
}  // namespace tessera::grammars
