// Which of a model's slips in a call are repaired, and which leave it unfinished or prose.
#include <fmt/format.h>

#include "tests/text/replies.h"

namespace tessera::replies {
namespace {

TEST_SUITE_BEGIN("reply");

TEST_CASE("prose about calls is text, and does not spoil a call after it") {
  for (const std::string prose :
       {"<tool_call> is a tag.", R"(<tool_call>{"name": "f", "arguments": {...}}</tool_call>)",
        R"(<tool_call>{"name":"f","arguments":[1]}</tool_call>)",
        R"(Like `<tool_call>{"name": "g", "arguments": {}}</tool_call>`.)",
        R"(Like {"name": "now", "arguments": {}})", R"({"name": "Ann", "arguments": {}})",
        "```\n{\"name\": \"now\", \"arguments\": {}}\n```", "{\n  \"a\": 1\n}"})
    CHECK(parse(kQwenJsonCalls, fmt::format("{}\n{}", prose, kNow)) ==
          Parts{said(prose), call("now", "{}")});
  for (const std::string prose :
       {"It is <tool_call>", "<tool_call><function=f> starts one.", "<function=f> starts one.",
        "Write <function=now></function>.", "```xml\n<function=now>\n</function>\n```",
        "<function=g>\n</function>"})
    CHECK(parse(kQwenXmlCalls, prose) == Parts{said(prose)});
  CHECK(parse(kGemmaCalls, "call: me {now}") == Parts{said("call: me {now}")});
}

TEST_CASE("a call without its trigger is an example unless it ends as calls do") {
  for (const auto& [syntax, text] : kSamples) {
    if (syntax->trigger.empty() || syntax->opening.empty()) continue;  // It takes one of the two.
    const std::string unopened(trim_space(without(text, syntax->trigger)));
    const std::string bare(trim_space(without(unopened, syntax->terminator)));
    const std::string open = bare.substr(0, bare.find("é"));
    const ReplyPart expected = call("f", kArguments);
    for (const std::string& prose :
         {bare + "\nShall I?", fmt::format("So:\n{0}\n{0}\nShall I?", bare), "Write " + bare,
          "~~~\n" + unopened + "\n~~~", "```\n" + unopened + "\n```", open + "\nAnd so on."}) {
      CHECK(parse(*syntax, prose) == Parts{said(prose)});
      CHECK(parse(*syntax, fmt::format("{}\n{}", prose, text)) == Parts{said(prose), expected});
    }
    CHECK(parse(*syntax, fmt::format("{0}\n{0}\n", bare)) == Parts{expected, expected});
    CHECK(parse(*syntax, "The ` key.\n" + unopened) == Parts{said("The ` key."), expected});
    CHECK(is_one_unfinished_call(parse_in_pieces(format_of(*syntax), open, 1, 1, true)));
    if (syntax->form == ArgumentForm::kTagged)
      CHECK(parse(*syntax, "So." + unopened) == Parts{said("So."), expected});
  }
  const std::string form = "Example:\n{\"name\": \"f\", \"arguments\": {\"s\": <yours>}}\nFill in.";
  CHECK(parse(kQwenJsonCalls, form) == Parts{said(form)});
}

TEST_CASE("a call may lack its opening tag, its closing tag, or both") {
  const ReplyPart expected = call("f", kArguments);
  for (const auto& [syntax, text] : kSamples) {
    if (syntax->trigger.empty() || syntax->opening.empty()) continue;  // It takes one of the two.
    const std::string unopened = without(text, syntax->trigger);
    const std::string unclosed = without(text, syntax->terminator);
    for (const std::string& slip : {unopened, unclosed, without(unopened, syntax->terminator)}) {
      CHECK(parse(*syntax, "So:\n" + slip) == Parts{said("So:"), expected});
      CHECK(parse(*syntax, fmt::format("{}\n{}", slip, text)) == Parts{expected, expected});
    }
    CHECK(parse(*syntax, std::string(trim_end(unclosed)) + "\nDone.") ==
          Parts{expected, said("\nDone.")});
    if (syntax->form != ArgumentForm::kTagged) continue;
    CHECK(parse(*syntax, without(text, syntax->closing)) == Parts{expected});
    CHECK(parse(*syntax, without(unclosed, syntax->closing)) == Parts{expected});
  }
}

TEST_CASE("any argument may lack its end tag") {
  for (const auto& [syntax, text] : kSamples) {
    if (syntax->form != ArgumentForm::kTagged) continue;
    const std::string_view tag = trim_space(syntax->tags.after_value);
    const size_t size = tag.size() + (syntax == &kQwenXmlCalls ? 1 : 0);
    const ReplyPart expected = call("f", kArguments);
    for (size_t at = text.find(tag); at != std::string::npos; at = text.find(tag, at + 1)) {
      const std::string slip = std::string(text).erase(at, size);
      CHECK(parse(*syntax, slip) == Parts{expected});
      CHECK(parse(*syntax, fmt::format("{0}\nAnd:\n{0}", slip)) ==
            Parts{expected, said("\nAnd:"), expected});
    }
  }
  CHECK(parse_xml("<parameter=s>\na\n<parameter=unlisted>\n1\n</parameter>\n") ==
        Parts{call("f", R"({"s":"a","unlisted":1})")});
  CHECK(parse_xml("<parameter=s>\na") == Parts{call("f", R"({"s":"a"})")});
  CHECK(parse_xml("<parameter=s>\n<s>a</s>\n") == Parts{call("f", R"({"s":"<s>a</s>"})")});
  CHECK(parse_xml("<parameter=s>a<parameter=n>1") == Parts{call("f", R"({"s":"a","n":1})")});
}

TEST_CASE("a misspelt tag is no part of a value") {
  for (const std::string tag : {"</s>", "</param>", "</parameter", "</parameter >"})
    for (const std::string& value : {"<parameter=s>\na\n" + tag, "<parameter=s>a" + tag}) {
      CHECK(parse_xml(value + "\n") == Parts{call("f", R"({"s":"a"})")});
      CHECK(parse_xml(value + "\n<parameter=n>\n1\n</parameter>\n") ==
            Parts{call("f", R"({"s":"a","n":1})")});
    }
  for (const std::string end : {"</parameter>\n", ""})
    CHECK(parse_xml("<parameter name=\"s\">\na\n" + end + "<parameter name='n'>1</parameter>") ==
          Parts{call("f", R"({"s":"a","n":1})")});
  const std::string& dsml = kSamples[4].second;
  const std::string_view tag = trim_space(kDsmlCalls.tags.after_value);
  for (size_t at = dsml.find(tag); at != std::string::npos; at = dsml.find(tag, at + 1))
    CHECK(parse(kDsmlCalls, std::string(dsml).replace(at, tag.size(), "</parameter>")) ==
          Parts{call("f", kArguments)});
}

TEST_CASE("a Gemma string that a plain quote closes does not run on") {
  const std::string slip = R"(<|tool_call>call:f{s:<|"|>a"}<tool_call|>)";
  const ReplyPart expected = call("f", R"({"s":"a"})");
  CHECK(parse(kGemmaCalls, slip + slip) == Parts{expected, expected});
  for (const char* const arguments :
       {R"({s:<|"|>a",word:"b<|"|>})", R"({s:<|"|>a", word: "b<|"|>})", R"({s:<|"|>say "a"})",
        R"({s:<|"|>a}<tool_call|><|tool_call>call:f{s:"b<|"|>})"})
    CHECK(is_one_unfinished_call(parse_gemma(arguments)));
  for (const std::string text : {R"({s:"a",word:"b"})", R"('"' {s: "a", word: "b"})", R"(",k:")",
                                 R"(a"}<tool_call|>)", "<tool_call|> or <|tool_call>"})
    CHECK(parse_gemma(fmt::format("{{s:{0}{1}{0}}}", kGemmaQuote, text)) ==
          Parts{call("f", Json{{"s", text}}.dump())});
}

TEST_CASE("slips in quotes, commas and line breaks are repaired") {
  const Parts expected{call("f", R"({"s":"a\n'b'","list":[true,null]})")};
  for (const char* const slip :
       {"{\"s\": \"a\n'b'\", \"list\": [true, null]}", R"({'s': 'a\n\'b\'', 'list': [True, None]})",
        R"({s: "a\n'b'", list: [true, null,],})", R"({“s”: “a\n'b'”, “list”: [true, null]})",
        "{<|\"|>s<|\"|>:<|\"|>a\n'b'<|\"|>,list:[true,null]}"}) {
    CHECK(parse_json(slip) == expected);
    CHECK(parse_gemma(slip) == expected);
    CHECK(parse(kLlamaCalls, fmt::format("{{'name': 'f', 'parameters': {}}}", slip)) == expected);
  }
  CHECK(parse_xml("<parameter=\"s\">\na\n'b'\n</parameter><parameter='list'>[True, None,]") ==
        expected);
  CHECK(parse(kDsmlCalls,
              "<｜DSML｜invoke name='f'><｜DSML｜parameter name='s'>a\n'b'</｜DSML｜parameter>"
              "<｜DSML｜parameter name=list string='false'>[True, None]</｜DSML｜parameter>"
              "</｜DSML｜invoke>") == expected);
  CHECK(parse_xml("<parameter=s>\r\na\r\nb\r\n</parameter>\r\n") ==
        Parts{call("f", R"({"s":"a\r\nb"})")});
  CHECK(parse_xml("<parameter=s>\na\r\n</parameter>\n") == Parts{call("f", R"({"s":"a\r"})")});
  CHECK(parse_json(R"({"s": "\d+"})") == Parts{call("f", R"({"s":"\\d+"})")});
  CHECK(parse_json(R"*({"s": "import re\nre.match(\"\d+\.\")\n"})*") ==
        Parts{call("f", R"*({"s":"import re\nre.match(\"\\d+\\.\")\n"})*")});
  CHECK(parse_json(R"({"s": "\u00e9\ud83e\uddec\ud83c\u0041\/"})") ==
        Parts{call("f", "{\"s\":\"é🧬\uFFFDA/\"}")});
  for (const char* const braces : {R"({"n": 1)", R"({"n": 1}})"})
    CHECK(parse_json(braces) == Parts{call("f", R"({"n":1})")});
}

TEST_CASE("a slip that has two meanings leaves the call unfinished, and ends the reply") {
  for (const char* const slip :
       {R"({"s": "say "hi" now"})", R"({"s": "C:\dir\new"})", R"({"s": "a"}, "n": 1})",
        R"({"s": "a"}}, "n": 1)", R"({"s": "a"}, "type": "b")", R"({"s": bare})", R"({"n": 1 2})",
        R"({"s": "a})", R"({"s": "cp 'C:\data' D:\new"})", R"({"s": "'\d\n'"})"}) {
    CHECK(is_one_unfinished_call(parse_json(slip + ("}</tool_call>" + kNow))));
    CHECK(is_one_unfinished_call(parse_gemma(slip)));
  }
  for (const char* const slip :
       {"<parameter=s>\na</parameter>\nn>\n1\n</parameter>\n",
        "<parameter=s>\na</parameter>\n1\n</parameter>\n",
        "<parameter=s>\na </parameter> <n>\n1\n</parameter>\n",
        "<parameter=s>\na\n</s>\n<n>\n1\n</n>\n", "<parameter=s>\na\n</value>\n",
        "<parameter=s>\na\n<parameter>\n", "<parameter=s>\na\n<parameter=n>1\n</parameter>\n",
        "<parameter=s>\na<parameter=n>\n1\n</parameter>\n",
        "<parameter=s>\n<parameter name=\"x\">1</parameter>\n",
        "<parameter=s>\na\n  <parameter=n>1</parameter>\n", "<parameter=s>a</parameter>and",
        "<parameter=s>\na\n</parameter>\n1\n</parameter>\n",
        "<parameter=s>\na\n</parameter>\n</parameter>\n",
        "<parameter=s>a</parameter>and <parameter=n>1</parameter>",
        "<parameter=s>\na\n<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n"})
    CHECK(is_one_unfinished_call(parse_xml(slip)));
}

TEST_CASE("what a grammar has made has no slips") {
  ReplyFormat format = format_of(kQwenXmlCalls);
  format.enforced = true;
  const std::string text = "a\n<parameter=n>\n1\n</function>\n</tool_call>\n<tool_call>";
  CHECK(parse(format, "<tool_call>\n<function=f>\n<parameter='s'>\n" + text +
                          "\n</parameter>\n</function>\n</tool_call>") ==
        Parts{call("f", Json{{"'s'", text}}.dump())});
  const std::string unchecked = "<function=now>\n</function>";
  CHECK(parse(format, unchecked) == Parts{said(unchecked)});
  format.syntax.calls = &kGemmaCalls;
  CHECK(parse(format, "<|tool_call>call:f{'n':1}<tool_call|>") == Parts{call("f", R"({"'n'":1})")});
}

TEST_CASE("<tool_call> holds JSON or XML, whichever the template was taken for") {
  CHECK(parse(kQwenXmlCalls, kSamples[0].second) == Parts{call("f", kArguments)});
  CHECK(parse(kQwenJsonCalls, kSamples[1].second) == Parts{call("f", kArguments)});
}

TEST_CASE("arguments that nest without end are malformed") {
  const std::string nest = std::string(100000, '[') + std::string(100000, ']');
  const std::pair<const CallSyntax*, std::string> replies[] = {
      {&kGemmaCalls, "<|tool_call>call:f{list:" + nest + "}<tool_call|>"},
      {&kLlamaCalls, R"({"name":"f","parameters":{"list":)" + nest + "}}"}};
  for (const auto& [syntax, reply] : replies)
    CHECK(is_one_unfinished_call(parse_in_pieces(format_of(*syntax), reply, 7, 7)));
}

TEST_CASE("JSON calls are read as models really write them") {
  const auto read = [](const std::string& json) {
    return parse(kQwenJsonCalls, "<tool_call>" + json + "</tool_call>");
  };
  CHECK(read(R"({"arguments": {"n": 1}, "name": "f"})") == Parts{call("f", R"({"n":1})")});
  CHECK(read(R"({"name": "f", "arguments": "{\"n\": 1}"})") == Parts{call("f", R"({"n":1})")});
  CHECK(read(R"({{"name": "f", "arguments": {"n": 1}}})") == Parts{call("f", R"({"n":1})")});
  CHECK(read("\n```json\n{\"name\": \"now\"}\n```\n") == Parts{call("now", "{}")});
  CHECK(read(R"({"name": "now"})") == Parts{call("now", "{}")});
  CHECK(read(R"({"name": "f", "arguments": {"s": "</tool_call>"}})") ==
        Parts{call("f", R"({"s":"</tool_call>"})")});
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::replies
