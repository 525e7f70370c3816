// gpt-oss's format: its replies, its grammars and its prompts.
#include "text/reply/harmony.h"

#include <fmt/format.h>

#include <fstream>
#include <iterator>

#include "tests/text/grammars.h"
#include "tests/text/replies.h"
#include "text/chat/chat_template.h"

namespace tessera::replies {
namespace {

using grammars::check;
using grammars::compile;

const std::string kAnalysis = "<|channel|>analysis<|message|>";
const std::string kPreamble = "<|channel|>commentary<|message|>";
const std::string kFinal = "<|channel|>final<|message|>";
const std::string kNext = "<|end|><|start|>assistant";
const std::string kThought = kAnalysis + "Hm." + kNext;
const std::string kToF = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>";
const std::string kOne = R"({"n": 1})";

ReplyFormat harmony_format(ReplyStart start = ReplyStart::kUndecided) {
  return {.syntax = harmony::kSyntax, .start = start, .tools = kTools};
}

Parts read(const std::string& reply) { return parse(harmony_format(), reply); }

const ChatTemplate& chat_template() {
  static const ChatTemplate shared = [] {
    std::ifstream file("tests/text/templates/harmony.jinja");
    return ChatTemplate(std::string(std::istreambuf_iterator<char>(file), {}),
                        grammars::tokenizer());
  }();
  return shared;
}

// Whether the prompt has `text`.
bool shows(const Chat& chat, const std::string& text) {
  return chat_template().render(chat).str().find(text) != std::string::npos;
}

TEST_SUITE_BEGIN("harmony");

TEST_CASE("channels are reasoning and text") {
  CHECK(read(kThought + kFinal + " 4.\n") == Parts{thought("Hm."), said(" 4.\n")});
  CHECK(read(kFinal + "4.") == Parts{said("4.")});
  CHECK(read(kThought + kThought + kPreamble + "So." + kNext + kFinal + "4.<|end|>\n") ==
        Parts{thought("Hm.\n\nHm."), said("So.\n\n4.")});
  CHECK(read(kThought + "<|channel|>final <|constrain|>JSON<|message|>{}") ==
        Parts{thought("Hm."), said("{}")});
  CHECK(parse(harmony_format(ReplyStart::kReasoning), "Hm." + kNext + kFinal + "4.") ==
        Parts{thought("Hm."), said("4.")});
  CHECK(parse(harmony_format(ReplyStart::kAnswer), " to=4") == Parts{said(" to=4")});
}

TEST_CASE("a recipient makes a call, wherever the header has it") {
  const ReplyPart f = call("f", kOne);
  for (const std::string header :
       {kToF.c_str(), " to=functions.f<|channel|>commentary json<|message|>",
        "<|channel|>commentary to=functions.f<|constrain|> json<|message|>",
        "<|channel|>analysis to=functions.f code<|message|>",
        "<|channel|>commentary to=functions.f<|channel|>commentary<|message|>",
        "<|channel|>commentary to=f<|message|>", "<|channel|>commentary to=functions.f json"}) {
    CHECK(read(header + kOne) == Parts{f});
    CHECK(read(fmt::format("{0}{1}So.{2}{3}{4}{2}{3}{{n: 1,}}", kThought, kPreamble, kNext, header,
                           kOne)) == Parts{thought("Hm."), said("So."), f, f});
  }
  CHECK(read(" to=functions.now<|message|>") == Parts{call("now", "{}")});
  CHECK(read(kToF + R"({"s": "<|end|>"})") == Parts{call("f", R"({"s": "<|end|>"})")});
  CHECK(is_one_unfinished_call(read(kToF + R"({"n": one})")));
  CHECK(is_one_unfinished_call(read(kToF + "one")));
}

TEST_CASE("a message that cannot be a call stays in its channel") {
  CHECK(read("<|channel|>analysis to=python code<|message|>1 + 1") == Parts{thought("1 + 1")});
  CHECK(read("<|channel|>commentary to=assistant" + kAnalysis + "{}") == Parts{thought("{}")});
  const std::string search = "<|channel|>commentary to=browser.search<|message|>{}";
  CHECK(read(search) == Parts{call("browser.search", "{}")});
  ReplyFormat format = harmony_format();
  format.unknown_tools = false;
  CHECK(parse(format, search) == Parts{said("{}")});
  format.syntax.calls = nullptr;
  CHECK(parse(format, kToF + kOne) == Parts{said(kOne)});
}

TEST_CASE("a body needs no header, and a header that is cut off is dropped") {
  CHECK(read("Four.") == Parts{said("Four.")});
  CHECK(read(kThought + "<|channel|>final It is 4.") == Parts{thought("Hm."), said(" It is 4.")});
  const std::string reply = kThought + kToF;
  for (size_t size = kAnalysis.size() + 10; size <= reply.size(); ++size)
    CHECK(parse_in_pieces(harmony_format(), reply.substr(0, size), 1, 1, /*cut_off=*/true) ==
          Parts{thought("Hm.")});
}

TEST_CASE("only the token ends a message, and nothing ends an answer that has a format") {
  ReplyFormat format = harmony_format();
  format.marked_close = true;
  ReplyParser parser(format);
  Parts parts;
  for (const char* token : {kAnalysis.c_str(), "<|", "end|>", "<|end|>", kPreamble.c_str(), "<|",
                            "end|>", "<|end|>", kFinal.c_str(), "4"}) {
    parser.note_token(token);
    for (ReplyPart& part : parser.push(token)) append_part(parts, part);
  }
  CHECK(parts == Parts{thought("<|end|>"), said("<|end|>\n\n4")});
  format = harmony_format();
  format.calls_after_text = false;
  CHECK(parse(format, kFinal + "\"<|end|>\"") == Parts{said("\"<|end|>\"")});
}

TEST_CASE("grammars leave the reasoning free, and bind the last message") {
  const Json schema = Json::parse(R"({"type": "object", "required": ["n"]})");
  const std::string to_f = " to=functions.f<|channel|>commentary json<|message|>";
  const std::string spoken = kThought + kPreamble + "So." + kNext + kToF + kOne;
  ReplyRules rules{
      .syntax = harmony::kSyntax, .start = ReplyStart::kUndecided, .tools = {{"f", &schema, true}}};
  check(compile(rules), {kThought + kFinal + "Hi", kThought + kToF + kOne, to_f + kOne, spoken},
        {"Hi", kThought, kToF + "{}", " to=functions.g<|channel|>commentary<|message|>{}"});
  rules.answer_schema = &schema;
  check(compile(rules),
        {kThought + kFinal + kOne, "<|channel|>final <|constrain|>json<|message|>" + kOne,
         kToF + kOne},
        {kOne, kFinal + "Hi", kFinal + "{}", spoken});
  rules.must_call = true;
  check(compile(rules), {kThought + kToF + kOne},
        {kFinal + kOne, spoken, kThought + kThought + kToF + kOne});
  rules.start = ReplyStart::kReasoning;
  check(compile(rules), {"Hm." + kNext + to_f + kOne}, {to_f + kOne});
}

TEST_CASE("a history is fitted to the template") {
  const ReplySyntax& syntax = chat_template().reply_syntax();
  CHECK((syntax.harmony && syntax.calls == &harmony::kCalls));
  CHECK(reply_start(syntax, "<|start|>assistant") == ReplyStart::kUndecided);
  CHECK(reply_start(syntax, "<|start|>assistant" + kFinal) == ReplyStart::kAnswer);

  Json messages =
      Json::parse(R"([{"role": "assistant", "reasoning_content": "Hm.", "content": "So.",
      "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}])");
  CHECK(shows({messages}, kAnalysis + "Hm.\n\nSo." + kNext + " to=functions.f"));
  Json& calls = messages[0]["tool_calls"];
  calls.push_back(Json(calls[0]));
  CHECK_THROWS_AS(chat_template().render({messages}), TemplateError);  // The server splits them.
  calls.clear();
  messages[0]["content"] = kAnalysis + "Hm.<|end|>4.";
  CHECK(shows({messages}, kFinal + "4.<|end|>"));

  const Json tools = Json::parse(R"([{"function": {"name": "f", "parameters":
      {"properties": {"n": {"enum": [1, 2], "default": 2}}}}}])");
  CHECK(shows({messages, &tools}, "type f n // default: 2"));
}

TEST_CASE("the prompt gives a level of effort that the model knows, and the answer's schema") {
  const Json messages = Json::parse(R"([{"role": "system", "content": "Be brief."}])");
  const auto shows_with = [&](const Json& variables, const std::string& text) {
    return shows({messages, nullptr, &variables}, text);
  };
  CHECK(shows({messages}, "Reasoning: medium"));
  CHECK(shows_with({{"enable_thinking", false}}, "Reasoning: low"));
  for (const auto& [asked, given] :
       {std::pair("minimal", "low"), {"medium", "medium"}, {"max", "high"}})
    CHECK(shows_with({{"reasoning_effort", asked}}, std::string("Reasoning: ") + given));
  CHECK(
      shows_with({{"response_format", {{"type", "array"}}}},
                 "Be brief.\n\n# Response Formats\n\n## response\n\n{\"type\":\"array\"}<|end|>"));
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::replies
