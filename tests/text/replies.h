// What the tests of the reply parser share.
#pragma once

#include <doctest/doctest.h>

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "text/reply/parser.h"
#include "text/reply/syntaxes.h"

namespace tessera {

inline doctest::String toString(const std::vector<ReplyPart>& parts) {
  std::string shown;
  for (const ReplyPart& part : parts)
    shown += "[" + std::to_string(static_cast<int>(part.kind)) + part.name + " " + part.text +
             (part.unfinished ? "..." : "]");
  return shown.c_str();
}

namespace replies {

using Json = nlohmann::ordered_json;
using Parts = std::vector<ReplyPart>;
using Kind = ReplyPart::Kind;

inline ReplyPart thought(const std::string& text) { return {Kind::kReasoning, text}; }
inline ReplyPart said(const std::string& text) { return {Kind::kText, text}; }
inline ReplyPart call(const std::string& name, const std::string& arguments) {
  return {Kind::kCall, Json::parse(arguments).dump(), name};
}
inline ReplyPart unfinished(const std::string& name, const std::string& arguments) {
  return {Kind::kCall, arguments, name, true};
}

inline const auto kTools = std::make_shared<const Json>(Json::parse(R"({
  "now": null,
  "f": {
    "$defs": {"word": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}},
    "properties": {
      "s": {"type": "string"}, "n": {"type": "integer"}, "b": {"type": "boolean"},
      "list": {"type": "array"}, "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
      "word": {"$ref": "#/$defs/word"}, "loop": {"$ref": "#/$defs/loop"},
      "grade": {"enum": ["1", "2"]}}}})"));

inline ReplyFormat format_of(const CallSyntax& calls) {
  const bool gemma = &calls == &kGemmaCalls;
  return {.syntax = {gemma ? "<|channel>thought" : "<think>", gemma ? "<channel|>" : "</think>",
                     &calls},
          .start = ReplyStart::kUndecided,
          .tools = kTools};
}

inline Parts parse_in_pieces(const ReplyFormat& format, std::string_view reply, size_t first,
                             size_t others, bool cut_off = false) {
  ReplyParser parser(format);
  Parts parts;
  for (size_t at = 0, size = first; at < reply.size(); at += size, size = others)
    for (ReplyPart& part : parser.push(reply.substr(at, size))) append_part(parts, part);
  for (ReplyPart& part : parser.finish(cut_off)) append_part(parts, part);
  return parts;
}

// Whole, a byte at a time, and cut in two at every byte.
inline Parts parse(const ReplyFormat& format, const std::string& reply) {
  CAPTURE(reply);
  const Parts whole = parse_in_pieces(format, reply, reply.size(), 1);
  REQUIRE(parse_in_pieces(format, reply, 1, 1) == whole);
  for (size_t cut = 1; cut < reply.size(); ++cut)
    REQUIRE(parse_in_pieces(format, reply, cut, reply.size()) == whole);
  return whole;
}

inline Parts parse(const CallSyntax& calls, const std::string& reply) {
  return parse(format_of(calls), reply);
}

// One call, as each family's template prints it.
inline const std::string kArguments = R"({"s":" a\n\"é\" <b> {","n":-3,"list":[1.5,{"k":true}]})";
inline const std::pair<const CallSyntax*, std::string> kSamples[] = {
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
    {&kLfm2Calls,
     R"(<|tool_call_start|>[f(s=' a\n"é" <b> {', n=-3, list=[1.5, {'k': True}])]<|tool_call_end|>)"},
};

// One call of `f`.
inline Parts parse_json(const std::string& arguments) {
  return parse(kQwenJsonCalls,
               R"(<tool_call>{"name": "f", "arguments": )" + arguments + "}</tool_call>");
}
inline Parts parse_xml(const std::string& arguments) {
  return parse(kQwenXmlCalls,
               "<tool_call>\n<function=f>\n" + arguments + "</function>\n</tool_call>");
}
inline Parts parse_gemma(const std::string& arguments) {
  return parse(kGemmaCalls, "<|tool_call>call:f" + arguments + "<tool_call|>");
}

inline std::string without(std::string text, std::string_view part) {
  return text.erase(text.find(part), part.size());
}

inline bool is_one_unfinished_call(const Parts& parts) {
  return parts.size() == 1 && parts[0].unfinished && !Json::accept(parts[0].text);
}

inline const std::string kNow = R"(<tool_call>{"name":"now","arguments":{}}</tool_call>)";

}  // namespace replies
}  // namespace tessera
