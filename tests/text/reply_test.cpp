// The parser of reasoning and tool calls.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <vector>

#include "text/reply/parser.h"

namespace tessera {

doctest::String toString(const std::vector<ReplyPart>& parts) {
  std::string shown;
  for (const ReplyPart& part : parts)
    shown += "[" + std::to_string(static_cast<int>(part.kind)) + part.name + " " + part.text + "]";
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
                      size_t others) {
  ReplyParser parser(format);
  Parts parts;
  for (size_t at = 0, size = first; at < reply.size(); at += size, size = others)
    for (ReplyPart& part : parser.push(reply.substr(at, size))) append_part(parts, part);
  for (ReplyPart& part : parser.finish()) append_part(parts, part);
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

const std::string kNow = R"(<tool_call>{"name":"now","arguments":{}}</tool_call>)";

TEST_SUITE_BEGIN("reply");

TEST_CASE("a template's tags name its syntax") {
  CHECK(recognise_syntax("<tool_call> <think>").calls == &kQwenJsonCalls);
  CHECK(recognise_syntax("<tool_call>\\n<function=").calls == &kQwenXmlCalls);
  CHECK(recognise_syntax("<|start_header_id|>ipython").calls == &kLlamaCalls);
  CHECK(recognise_syntax("<|tool_call>call:").calls == &kGemmaCalls);
  CHECK(recognise_syntax("'｜DSML｜' + 'tool_calls>'").calls == &kDsmlCalls);
  CHECK(recognise_syntax("<tool_call><arg_key>").calls == nullptr);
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

TEST_CASE("a call that is cut off anywhere is text") {
  for (const auto& [syntax, text] : kSamples)
    for (size_t size = 1; size < text.size(); ++size) {
      const std::string reply = " " + text.substr(0, size);
      REQUIRE(parse_in_pieces(format_of(*syntax), reply, 1, 1) == Parts{said(reply)});
    }
}

TEST_CASE("a malformed call is text, and does not spoil the next") {
  for (const std::string bad :
       {"<tool_call> is a tag.", R"(<tool_call>{"name":"now","arguments":{}</tool_call>)",
        R"(<tool_call>{"name":"unknown","arguments":{}}</tool_call>)",
        R"(<tool_call>{"name":"f","arguments":[1]}</tool_call>)",
        R"(<tool_call>{"name":"f","arguments":{"n":1,}}</tool_call>)",
        R"(<tool_call>{"name":"now","arguments":{}} and</tool_call>)"})
    CHECK(parse(kQwenJsonCalls, fmt::format("{}\n{}", bad, kNow)) ==
          Parts{said(bad), call("now", "{}")});
  for (const std::string bad :
       {"<|tool_call>call:f{s:bare}<tool_call|>", "<|tool_call>call:f{n:1,}<tool_call|>"})
    CHECK(parse(kGemmaCalls, bad) == Parts{said(bad)});
}

TEST_CASE("arguments that nest without end are text") {
  const std::string nest = std::string(100000, '[') + std::string(100000, ']');
  const std::pair<const CallSyntax*, std::string> replies[] = {
      {&kGemmaCalls, "<|tool_call>call:f{list:" + nest + "}<tool_call|>"},
      {&kLlamaCalls, R"({"name":"f","parameters":{"list":)" + nest + "}}"}};
  for (const auto& [syntax, reply] : replies)
    CHECK(parse_in_pieces(format_of(*syntax), reply, 7, 7) == Parts{said(reply)});
}

TEST_CASE("JSON calls are read as models really write them") {
  const auto read = [](const std::string& json) {
    return parse(kQwenJsonCalls, "<tool_call>" + json + "</tool_call>");
  };
  CHECK(read(R"({"arguments": {"n": 1}, "name": "f"})") == Parts{call("f", R"({"n":1})")});
  CHECK(read(R"({"name": "f", "arguments": "{\"n\": 1}"})") == Parts{call("f", R"({"n":1})")});
  CHECK(read(R"({"name": "now"})") == Parts{call("now", "{}")});
  CHECK(read(R"({"name": "f", "arguments": {"s": "</tool_call>"}})") ==
        Parts{call("f", R"({"s":"</tool_call>"})")});
}

TEST_CASE("bare JSON is a call only if it is the whole answer") {
  const std::string now = R"({"type": "function", "name": "now", "parameters": {}})";
  CHECK(parse(kLlamaCalls, now) == Parts{call("now", "{}")});
  for (const std::string& text :
       {now + " is one.", "Like " + now, std::string(R"({"name": "now"})")})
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

TEST_CASE("an XML argument may hold its own end tag") {
  for (const std::string file :
       {"<a>\n  <parameter name=\"x\">1</parameter>\n  <parameter>2</parameter>\n</a>",
        "</parameter>", "</parameter></parameter> <", "</parameter>\n</function>\n<b>"}) {
    const std::string open =
        "<tool_call>\n<function=f>\n<parameter=s>\n" + file + "\n</parameter>\n";
    const std::string close = "</function>\n</tool_call>";
    CHECK(parse(kQwenXmlCalls, open + close) == Parts{call("f", Json{{"s", file}}.dump())});
    CHECK(parse(kQwenXmlCalls, fmt::format("{}<parameter=n>1</parameter>{}", open, close)) ==
          Parts{call("f", Json{{"s", file}, {"n", 1}}.dump())});
  }
}

TEST_CASE("stray text after an XML argument does not join it to what follows") {
  const std::string open = "<tool_call><function=f><parameter=s>a</parameter>";
  const std::string close = "</function></tool_call>";
  for (const std::string stray : {"and", "and <parameter=n>1</parameter>", "</tool_call>"}) {
    const std::string bad = fmt::format("{}{}{}", open, stray, close);
    CHECK(parse(kQwenXmlCalls, fmt::format("{}\n{}{}", bad, open, close)) ==
          Parts{said(bad), call("f", R"({"s":"a"})")});
    CHECK(parse(kQwenXmlCalls, fmt::format("{}\n<tool_call><function=now>{}", bad, close)) ==
          Parts{said(bad), call("now", "{}")});
  }
}

TEST_CASE("one DSML block may hold several calls") {
  const std::string now = "<｜DSML｜invoke name=\"now\">\n\n</｜DSML｜invoke>\n";
  CHECK(parse(kDsmlCalls, "<｜DSML｜tool_calls>\n" + now + now + "</｜DSML｜tool_calls>") ==
        Parts{call("now", "{}"), call("now", "{}")});
}

TEST_CASE("a call comes out with its last byte, and may end the reply") {
  ReplyFormat format = format_of(kQwenJsonCalls);
  format.parallel_calls = false;
  CHECK(parse(format, kNow + "a" + kNow) == Parts{call("now", "{}")});
  ReplyParser parser(format);
  for (const char byte : kNow.substr(0, kNow.size() - 1)) CHECK(parser.push({&byte, 1}).empty());
  CHECK(parser.push(">") == Parts{call("now", "{}")});
  CHECK(parser.ended());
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
    const std::string_view stock[] = {sample,
                                      sample,
                                      format.syntax.reasoning_open,
                                      format.syntax.reasoning_close,
                                      syntax->trigger,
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
      REQUIRE(Json::parse(part.text).is_object());
      ++calls;
    }
  }
  CHECK(calls > 30);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera
