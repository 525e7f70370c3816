// The parser of reasoning and tool calls.
#include <fmt/format.h>

#include <random>

#include "tests/text/replies.h"
#include "text/streaming.h"

namespace tessera::replies {
namespace {

TEST_SUITE_BEGIN("reply");

TEST_CASE("two calls are read back in every syntax, whole and streamed") {
  for (const CallSyntax* syntax : kCallSyntaxes) {
    if (syntax->trigger.empty()) continue;
    const ArgumentTags& tags = syntax->tags;
    const std::string arguments =
        syntax->form == ArgumentForm::kTagged
            ? fmt::format("{0}s{1}a b{3}{0}n{2}-3{3}", tags.before_key, tags.before_string,
                          tags.before_json, tags.after_value)
        : syntax->form == ArgumentForm::kPython ? "(s='a b', n=-3)"
        : syntax->form == ArgumentForm::kGemma  ? "{s:<|\"|>a b<|\"|>,n:-3}"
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
  CHECK(recognise_syntax("List of tools: [").calls == &kLfm2Calls);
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

TEST_CASE("a CDATA section is a string, and may hold any tag") {
  const auto parse_value = [](const std::string& value) {
    return parse(kMiniCpmCalls,
                 "<function name=\"f\"><param name=\"n\">" + value + "</param></function>");
  };
  CHECK(parse_value("1") == Parts{call("f", R"({"n": 1})")});
  for (const std::string text : {"1", "", "a\n</param></function> & [b[0]]>c]"})
    CHECK(parse_value("<![CDATA[" + text + "]]>") == Parts{call("f", Json{{"n", text}}.dump())});
  CHECK(is_one_unfinished_call(parse_value("<![CDATA[a")));
}

TEST_CASE("calls in Python take its literals, and JSON's") {
  const auto parse_list = [](const std::string& list) {
    return parse(kLfm2Calls, "<|tool_call_start|>" + list + "<|tool_call_end|>");
  };
  const ReplyPart now = call("now", "{}");
  CHECK(parse_list(R"([f(s="a), b(", b=True, list=[None, {'k': false}], n = 2,), now()])") ==
        Parts{call("f", R"j({"s": "a), b(", "b": true, "list": [null, {"k": false}], "n": 2})j"),
              now});
  CHECK(parse_list("[f(s='it's')]") == Parts{call("f", R"({"s": "it's"})")});
  for (const char* list : {"now(), now()", "[\n  now(),\n  now(),\n]", "[now(), now()"})
    CHECK(parse_list(list) == Parts{now, now});
  CHECK(parse(kLfm2Calls, "<|tool_call_start|>[now()]") == Parts{now});
  CHECK(parse(kLfm2Calls, "<|tool_call_start|>[now()]<|tool_call_end|>Asking.") ==
        Parts{now, said("Asking.")});
  for (const char* list :
       {"[f(1)]", "[f(n=1+2)]", "[f(s='g('a')')]", "[f(s='a'), n=1)]", "[f(s='a')')]"})
    CHECK(is_one_unfinished_call(parse_list(list)));
  for (const char* prose : {"[now()]", "<|tool_call_start|>[f(...)]"})
    CHECK(parse(kLfm2Calls, prose) == Parts{said(prose)});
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
    reply = to_valid_utf8(reply);  // As the server does, where the damage splits a character.
    CAPTURE(reply);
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
}  // namespace tessera::replies
