// The parser of reasoning and tool calls.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <vector>

#include "text/reply/parser.h"
#include "text/reply/syntaxes.h"
#include "text/reply/white_space.h"

namespace tessera {

doctest::String toString(const std::vector<ReplyPart>& parts) {
  std::string shown;
  for (const ReplyPart& part : parts)
    shown += "[" + std::to_string(static_cast<int>(part.kind)) + part.name + " " + part.text +
             (part.unfinished ? "..." : "]");
  return shown.c_str();
}

namespace {

using Json = nlohmann::ordered_json;
using Parts = std::vector<ReplyPart>;
using Kind = ReplyPart::Kind;

ReplyPart thought(const std::string& text) { return {Kind::kReasoning, text}; }
ReplyPart said(const std::string& text) { return {Kind::kText, text}; }
ReplyPart call(const std::string& name, const std::string& arguments) {
  return {Kind::kCall, Json::parse(arguments).dump(), name};
}
ReplyPart unfinished(const std::string& name, const std::string& arguments) {
  return {Kind::kCall, arguments, name, true};
}

const auto kTools = std::make_shared<const Json>(Json::parse(R"({
  "now": null,
  "f": {
    "$defs": {"word": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}},
    "properties": {
      "s": {"type": "string"}, "n": {"type": "integer"}, "b": {"type": "boolean"},
      "list": {"type": "array"}, "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
      "word": {"$ref": "#/$defs/word"}, "loop": {"$ref": "#/$defs/loop"},
      "grade": {"enum": ["1", "2"]}}}})"));

ReplyFormat format_of(const CallSyntax& calls) {
  const bool gemma = &calls == &kGemmaCalls;
  return {.syntax = {gemma ? "<|channel>thought" : "<think>", gemma ? "<channel|>" : "</think>",
                     &calls},
          .start = ReplyStart::kUndecided,
          .tools = kTools};
}

Parts parse_in_pieces(const ReplyFormat& format, std::string_view reply, size_t first,
                      size_t others, bool cut_off = false) {
  ReplyParser parser(format);
  Parts parts;
  for (size_t at = 0, size = first; at < reply.size(); at += size, size = others)
    for (ReplyPart& part : parser.push(reply.substr(at, size))) append_part(parts, part);
  for (ReplyPart& part : parser.finish(cut_off)) append_part(parts, part);
  return parts;
}

// Whole, a byte at a time, and cut in two at every byte.
Parts parse(const ReplyFormat& format, const std::string& reply) {
  CAPTURE(reply);
  const Parts whole = parse_in_pieces(format, reply, reply.size(), 1);
  REQUIRE(parse_in_pieces(format, reply, 1, 1) == whole);
  for (size_t cut = 1; cut < reply.size(); ++cut)
    REQUIRE(parse_in_pieces(format, reply, cut, reply.size()) == whole);
  return whole;
}

Parts parse(const CallSyntax& calls, const std::string& reply) {
  return parse(format_of(calls), reply);
}

// One call, as each family's template prints it.
const std::string kArguments = R"({"s":" a\n\"é\" <b> {","n":-3,"list":[1.5,{"k":true}]})";
const std::pair<const CallSyntax*, std::string> kSamples[] = {
    {&kQwenJsonCalls,
     "<tool_call>\n{\"name\": \"f\", \"arguments\": " + kArguments + "}\n</tool_call>"},
    {&kQwenXmlCalls,
     "<tool_call>\n<function=f>\n<parameter=s>\n a\n\"é\" <b> {\n</parameter>\n"
     "<parameter=n>\n-3\n</parameter>\n<parameter=list>\n[1.5, {\"k\": true}]\n</parameter>\n"
     "</function>\n</tool_call>"},
    {&kLlamaCalls, R"({"name": "f", "parameters": )" + kArguments + "}"},
    {&kGemmaCalls,
     "<|tool_call>call:f{s:<|\"|> a\n\"é\" <b> {<|\"|>,n:-3,list:[1.5,{k:true}]}<tool_call|>"},
    {&kDsmlCalls,
     "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"f\">\n"
     "<｜DSML｜parameter name=\"s\" string=\"true\"> a\n\"é\" <b> {</｜DSML｜parameter>\n"
     "<｜DSML｜parameter name=\"n\" string=\"false\">-3</｜DSML｜parameter>\n"
     "<｜DSML｜parameter name=\"list\" string=\"false\">[1.5, {\"k\": true}]</｜DSML｜parameter>\n"
     "</｜DSML｜invoke>\n</｜DSML｜tool_calls>"},
};

// One call of `f`.
Parts parse_json(const std::string& arguments) {
  return parse(kQwenJsonCalls,
               R"(<tool_call>{"name": "f", "arguments": )" + arguments + "}</tool_call>");
}
Parts parse_xml(const std::string& arguments) {
  return parse(kQwenXmlCalls,
               "<tool_call>\n<function=f>\n" + arguments + "</function>\n</tool_call>");
}
Parts parse_gemma(const std::string& arguments) {
  return parse(kGemmaCalls, "<|tool_call>call:f" + arguments + "<tool_call|>");
}

std::string without(std::string text, std::string_view part) {
  return text.erase(text.find(part), part.size());
}

bool is_one_unfinished_call(const Parts& parts) {
  return parts.size() == 1 && parts[0].unfinished && !Json::accept(parts[0].text);
}

const std::string kNow = R"(<tool_call>{"name":"now","arguments":{}}</tool_call>)";

TEST_SUITE_BEGIN("reply");

TEST_CASE("two calls are read back in every syntax, whole and streamed") {
  for (const CallSyntax* syntax : kCallSyntaxes) {
    if (syntax->trigger.empty()) continue;
    const ArgumentTags& tags = syntax->tags;
    const std::string arguments =
        syntax->form == ArgumentForm::kTagged
            ? fmt::format("{0}s{1}a b{3}{0}n{2}-3{3}", tags.before_key, tags.before_string,
                          tags.before_json, tags.after_value)
        : syntax->form == ArgumentForm::kGemma ? "{s:<|\"|>a b<|\"|>,n:-3}"
                                               : R"({"s": "a b", "n": -3})";
    const std::string one = fmt::format("{}f{}{}{}", syntax->before_name, syntax->after_name,
                                        arguments, syntax->after_arguments);
    const ReplyPart expected = call("f", R"({"s": "a b", "n": -3})");
    CHECK(parse(*syntax, fmt::format("Sure.{0}{1}{2}{1}{3}", syntax->before_calls, one,
                                     syntax->between_calls, syntax->after_calls)) ==
          Parts{said("Sure."), expected, expected});
  }
}

TEST_CASE("a template's tags name its syntax") {
  CHECK(recognise_syntax("<tool_call> <think>").calls == &kQwenJsonCalls);
  CHECK(recognise_syntax("<tool_call>\\n<function=").calls == &kQwenXmlCalls);
  CHECK(recognise_syntax("<|start_header_id|>ipython").calls == &kLlamaCalls);
  CHECK(recognise_syntax("<|tool_call>call:").calls == &kGemmaCalls);
  CHECK(recognise_syntax("<｜DSML｜tool_calls>").calls == &kDsmlCalls);
  CHECK(recognise_syntax("<tool_call><arg_key>").calls == &kGlm45Calls);
  CHECK(recognise_syntax("<|im_start|>").calls == nullptr);
  CHECK(recognise_syntax("<|im_start|>").reasoning_open.empty());

  const ReplySyntax gemma = recognise_syntax("<|tool_call> <channel|>");
  for (const char* tag : {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|\"|>"})
    CHECK(gemma.uses(tag));
  CHECK_FALSE(gemma.uses("<turn|>"));
  CHECK(format_of(kDsmlCalls).syntax.uses("｜DSML｜"));
  CHECK(reply_start(gemma, "<|turn>model\n") == ReplyStart::kUndecided);
  CHECK(reply_start(gemma, "<|channel>thought\n") == ReplyStart::kReasoning);
  CHECK(reply_start(gemma, "<|channel>thought\n<channel|>") == ReplyStart::kAnswer);
}

TEST_CASE("reasoning opens a reply or is opened by its prompt") {
  ReplyFormat format = format_of(kQwenJsonCalls);
  CHECK(parse(format, "\n<think>\na < b\n</think>\n\n  c\n") ==
        Parts{thought("a < b"), said("  c\n")});
  CHECK(parse(format, "<think>\n\n</think>\n\nc") == Parts{said("c")});
  CHECK(parse(format, "<think>a</thi") == Parts{thought("a</thi")});
  CHECK(parse(format, " a <think>b</think>") == Parts{said(" a <think>b</think>")});
  CHECK(parse(format, " <thin") == Parts{said(" <thin")});
  CHECK(parse(format, "<think>" + kNow + "</think>") == Parts{thought(kNow)});
  CHECK(parse(kGemmaCalls, "<|channel>thought\na\n<channel|>b") == Parts{thought("a"), said("b")});
  format.start = ReplyStart::kReasoning;
  CHECK(parse(format, "a\n</think>\n\nb") == Parts{thought("a"), said("b")});
}

TEST_CASE("calls may end a reply whose reasoning is open") {
  ReplyFormat format = format_of(kQwenXmlCalls);
  format.start = ReplyStart::kReasoning;
  const std::string now = "<tool_call>\n<function=now>\n</function>\n</tool_call>";
  CHECK(parse(format, "a\n" + now) == Parts{thought("a\n" + now)});

  format.calls_in_reasoning = true;
  const ReplyPart called = call("now", "{}");
  CHECK(parse(format, now) == Parts{called});
  CHECK(parse(format, "a\n\n" + now + "\n" + now + "\n") == Parts{thought("a"), called, called});
  CHECK(parse(format, now + " or <tool_call> " + now) ==
        Parts{thought(now + " or <tool_call>"), called});
  CHECK(parse(format, "a " + now + " \n</think>b") == Parts{thought("a " + now), said("b")});
  CHECK(parse(format, "a " + now + "</think>" + now) == Parts{thought("a " + now), called});
  for (const std::string& musing : {"a " + now + " no", "a " + now.substr(0, 30), now + " <tool_"})
    CHECK(parse(format, musing) == Parts{thought(musing)});

  const auto cut_off = [&](const std::string& reply) {
    return parse_in_pieces(format, reply, 1, 1, /*cut_off=*/true);
  };
  CHECK(cut_off("a\n<tool_call>\n<function=f>\n<parameter=s>\nb c") ==
        Parts{thought("a"), unfinished("f", R"({"s":"b c)")});
  CHECK(cut_off("a\n" + now + "\n<tool_call>\n<func") == Parts{thought("a"), called});
  CHECK(cut_off("a <tool_call> is") == Parts{thought("a <tool_call> is")});
}

TEST_CASE("without markup nothing is held back") {
  ReplyParser parser({});
  for (const std::string text : {" ", "<think>", "\n", "{"})
    CHECK(parser.push(text) == Parts{said(text)});
}

TEST_CASE("every syntax gives the same call") {
  for (const auto& [syntax, text] : kSamples) {
    const ReplySyntax tags = format_of(*syntax).syntax;
    const std::string reasoning =
        std::string(tags.reasoning_open) + "\nhm" + std::string(tags.reasoning_close);
    const ReplyPart expected = call("f", kArguments);
    CHECK(parse(*syntax, fmt::format("{}\n\n{}\n", reasoning, text)) ==
          Parts{thought("hm"), expected});
    if (syntax != &kLlamaCalls)
      CHECK(parse(*syntax, fmt::format("So:\n\n{0}\n{0}", text)) ==
            Parts{said("So:"), expected, expected});
  }
}

TEST_CASE("a string comes out while it is written") {
  for (const auto& [syntax, text] : kSamples) {
    ReplyParser parser(format_of(*syntax));
    CHECK(parser.push(text.substr(0, text.find("é") + 2)) ==
          Parts{unfinished("f", R"({"s":" a\n\"é)")});
    CHECK(parser.push("word") == Parts{unfinished("", "word")});
  }
}

TEST_CASE("a call that is cut off is neither text nor valid") {
  const std::string arguments = call("f", kArguments).text;
  for (const auto& [syntax, text] : kSamples) {
    const size_t first = syntax->trigger.empty() ? text.find("\"s\":") + 4 : syntax->trigger.size();
    for (size_t size = first; size < text.size(); ++size) {
      CAPTURE(text.substr(0, size));
      const Parts parts = parse_in_pieces(format_of(*syntax), text.substr(0, size), 1, 1, true);
      REQUIRE(parts.size() <= 1);
      for (const ReplyPart& part : parts) {
        REQUIRE(part.name == "f");
        REQUIRE(arguments.starts_with(part.text));
        REQUIRE(part.unfinished == (part.text != arguments));
      }
    }
  }
  CHECK(parse_in_pieces(format_of(kQwenJsonCalls), "a <", 1, 1, true) == Parts{said("a <")});
}

TEST_CASE("a model that stops within the arguments has not made a call") {
  for (const auto& [syntax, text] : kSamples)
    for (const char* const end : {"é", "-3", "list", "1.5"})
      CHECK(is_one_unfinished_call(parse(*syntax, text.substr(0, text.find(end) + 2))));
  for (const std::string end : {R"("argu)", R"("arguments": )", R"("arguments": "{\"s\": \"a)",
                                R"("arguments": "{\"s\": }"}</tool_call>)"})
    CHECK(parse(kQwenJsonCalls, R"(<tool_call>{"name": "f", )" + end) ==
          Parts{unfinished("f", "{")});
}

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
    if (syntax->trigger.empty()) continue;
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
    if (syntax->trigger.empty()) continue;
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

TEST_CASE("a number keeps all its digits") {
  const std::string n = "123456789012345678901234567890";
  const Parts expected{{Kind::kCall, fmt::format(R"({{"n":{0},"list":[-{0}]}})", n), "f"}};
  CHECK(parse_json(expected[0].text) == expected);
  CHECK(parse_json(Json(expected[0].text).dump()) == expected);
  CHECK(parse_gemma(fmt::format("{{n:{0},list:[-{0}]}}", n)) == expected);
  CHECK(parse_xml(fmt::format("<parameter=n>{0}</parameter><parameter=list>[-{0}]</parameter>",
                              n)) == expected);
}

TEST_CASE("a call to an unknown tool is passed on, unless tools are restricted") {
  for (auto [syntax, text] : kSamples) {
    text.replace(text.find('f', syntax->before_calls.size() + syntax->before_name.size()), 1, "g");
    ReplyFormat format = format_of(*syntax);
    CHECK(parse(format, text) == Parts{call("g", kArguments)});
    format.unknown_tools = false;
    CHECK(parse(format, text) == Parts{said(text)});
  }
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

TEST_CASE("bare JSON is a call only if it starts the answer") {
  const std::string now = R"({"type": "function", "name": "now", "parameters": {}})";
  const ReplyPart called = call("now", "{}");
  CHECK(parse(kLlamaCalls, now) == Parts{called});
  CHECK(parse(kLlamaCalls, fmt::format("{0}; {0} So.", now)) ==
        Parts{called, called, said(" So.")});
  const std::string unknown = R"({"name": "Ann", "parameters": {}})";
  CHECK(parse(kLlamaCalls, now + "; " + unknown) == Parts{called, call("Ann", "{}")});
  for (const std::string& text : {"Like\n" + now, std::string(R"({"name": "now"})"),
                                  std::string(R"({"name": "Ann", "age": 3})")})
    CHECK(parse(kLlamaCalls, text) == Parts{said(text)});
}

TEST_CASE("the schema gives an XML argument its type") {
  const auto read = [](const std::string& key, const std::string& text) {
    const Parts parts = parse(kQwenXmlCalls, "<tool_call><function=f><parameter=" + key + ">\n" +
                                                 text + "\n</parameter></function></tool_call>");
    return Json::parse(parts.at(0).text).at(key).dump();
  };
  CHECK(read("s", "12") == R"("12")");
  CHECK(read("s", "\n\"a\"\n") == R"("\n\"a\"\n")");
  CHECK(read("s", "") == R"("")");
  CHECK(read("n", "12") == "12");
  CHECK(read("n", "twelve") == R"("twelve")");
  CHECK(read("b", "True") == "true");
  CHECK(read("maybe", "null") == "null");
  CHECK(read("maybe", "12") == R"("12")");
  CHECK(read("word", "true") == R"("true")");
  CHECK(read("grade", "1") == R"("1")");
  CHECK(read("loop", "1") == "1");
  CHECK(read("unlisted", "[1]") == "[1]");
}

TEST_CASE("an XML argument may hold its own tags") {
  for (const std::string file :
       {"<a>\n  <parameter name=\"x\">1</parameter>\n  <parameter>2</parameter>\n</a>",
        "</parameter>", "</parameter></parameter> <", "</parameter>\n</function>\n<b>",
        "So:\n<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>",
        "<tool_call> holds `<parameter=k>`.", "use <parameter=n> here", "use <parameter=n>",
        "use </parameter></function></tool_call> here", "a\n</s>", "</param>\n</b>",
        "</parameter> ends what <parameter=n> starts", "a\n<parameter=n>\n1\n</parameter>\nb",
        "a\n<parameter=k>\n1\n</parameter>", "<parameter name=\"n\">1</parameter>",
        "a\n</function>\n</tool_call>", "a</function></tool_call> ends <parameter=k> too"}) {
    const std::string open =
        "<tool_call>\n<function=f>\n<parameter=s>\n" + file + "\n</parameter>\n";
    const std::string close = "</function>\n</tool_call>";
    CHECK(parse(kQwenXmlCalls, open + close) == Parts{call("f", Json{{"s", file}}.dump())});
    CHECK(parse(kQwenXmlCalls, fmt::format("{}<parameter=n>1</parameter>{}", open, close)) ==
          Parts{call("f", Json{{"s", file}, {"n", 1}}.dump())});
  }
}

TEST_CASE("one DSML block may hold several calls") {
  const std::string now = "<｜DSML｜invoke name=\"now\">\n\n</｜DSML｜invoke>\n";
  CHECK(parse(kDsmlCalls, "<｜DSML｜tool_calls>\n" + now + now + "</｜DSML｜tool_calls>") ==
        Parts{call("now", "{}"), call("now", "{}")});
}

TEST_CASE("a call may end the reply") {
  ReplyFormat format = format_of(kQwenJsonCalls);
  format.parallel_calls = false;
  CHECK(parse(format, kNow + "a" + kNow) == Parts{call("now", "{}")});
  ReplyParser parser(format);
  CHECK(parser.push(kNow) == Parts{call("now", "{}")});
  CHECK(parser.ended());
}

TEST_CASE("reasoning that is continued keeps its first blank") {
  ReplyFormat format = format_of(kQwenXmlCalls);
  format.start = ReplyStart::kReasoning;
  CHECK(ReplyParser(format).push(" so") == Parts{thought("so")});
  format.continued = true;
  CHECK(ReplyParser(format).push(" so") == Parts{thought(" so")});
}

TEST_CASE("where the end of the reasoning is marked, its spelling is reasoning") {
  ReplyFormat format = format_of(kQwenXmlCalls);
  format.marked_close = format.calls_in_reasoning = true;
  for (const std::string& reasoning : {std::string("a </think> b"), std::string("</think>"),
                                       "<tool_call></think>" + std::string(999, 'a')}) {
    ReplyParser parser(format);
    for (const char byte : "<think>" + reasoning + "\n") parser.note_token({&byte, 1});
    parser.note_token("</think>");
    Parts parts;
    for (const char byte : "<think>" + reasoning + "\n</think>c</think>")
      for (ReplyPart& part : parser.push({&byte, 1})) append_part(parts, part);
    CHECK(parts == Parts{thought(reasoning), said("c</think>")});
  }
}

TEST_CASE("an answer in JSON may quote a call") {
  ReplyFormat format = format_of(kQwenXmlCalls);
  format.calls_after_text = false;
  const std::string answer = R"(["<tool_call><function=now></function></tool_call>"])";
  CHECK(parse(format, answer) == Parts{said(answer)});
}

TEST_CASE("spliced and damaged replies parse the same wherever they are cut") {
  std::mt19937 random(9);
  int calls = 0;
  for (int round = 0; round < 250; ++round) {
    const auto& [syntax, sample] = kSamples[round % std::size(kSamples)];
    ReplyFormat format = format_of(*syntax);
    format.start = static_cast<ReplyStart>(random() % 3);
    format.parallel_calls = random() % 4 != 0;
    format.calls_after_text = random() % 4 != 0;
    format.enforced = random() % 4 == 0;
    const std::string_view stock[] = {sample,
                                      sample,
                                      format.syntax.reasoning_open,
                                      format.syntax.reasoning_close,
                                      syntax->trigger,
                                      std::string_view(sample).substr(syntax->trigger.size()),
                                      " \n",
                                      "a<"};
    std::string reply;
    for (size_t pieces = 1 + random() % 4; pieces > 0; --pieces) {
      std::string piece(stock[random() % std::size(stock)]);
      if (random() % 3 == 0) piece.erase(random() % (piece.size() + 1), 1 + random() % 9);
      reply += piece;
    }
    for (const ReplyPart& part : parse(format, reply)) {
      REQUIRE_FALSE(part.text.empty());
      if (part.kind != Kind::kCall) continue;
      REQUIRE(Json::accept(part.text) != part.unfinished);
      calls += part.unfinished ? 0 : 1;
    }
  }
  CHECK(calls > 30);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera
