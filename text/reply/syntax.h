// How a family of models writes its reasoning and its tool calls. The parser reads replies by this
// description, and grammars are built from it, so the two agree.
#pragma once

#include <cstdint>
#include <string_view>

namespace tessera {

enum class ArgumentForm : uint8_t {
  kJson,    // One JSON object.
  kGemma,   // The same with bare keys, and strings unescaped between two kGemmaQuote.
  kPython,  // Keyword arguments in parentheses.
  kTagged,  // An element for each argument: see ArgumentTags.
};

inline constexpr std::string_view kGemmaQuote = "<|\"|>";

// argument = before_key KEY (before_string TEXT | before_json JSON) after_value
//
// TEXT is unescaped, so grammars keep `after_value` out of it. Where `before_string` and
// `before_json` are the same, the tool's schema tells which a value is.
struct ArgumentTags {
  std::string_view before_key, before_string, before_json, after_value;
  bool cdata = false;  // TEXT may be one CDATA section.
};

inline constexpr std::string_view kCdataOpen = "<![CDATA[", kCdataClose = "]]>";

// calls = before_calls call (between_calls call)* after_calls
// call  = before_name NAME after_name ARGUMENTS after_arguments
//
// The white space is what the family's template prints; the parser takes any.
struct CallSyntax {
  // What `calls` starts with, and what tells them from prose. Without one, a call is bare JSON:
  // it has to start the answer, and grammars allow only one.
  std::string_view trigger;
  std::string_view before_calls, between_calls, after_calls;
  std::string_view before_name, after_name, after_arguments;
  ArgumentForm form = ArgumentForm::kJson;
  ArgumentTags tags;               // With kTagged.
  bool may_end_reasoning = false;  // Its models sometimes call without closing their reasoning.

  // The tags one by one, for the parser, since models leave some of them out:
  // trigger list_start (opening NAME [before_id ID] name_end ARGUMENTS closing)+ terminator
  // Any may be empty. With kJson and no `name_end`, NAME and ARGUMENTS are members of one object.
  std::string_view list_start, opening;
  std::string_view name_key = "name";
  std::string_view name_end, before_id, closing, terminator;

  constexpr bool is_one_object() const { return form == ArgumentForm::kJson && name_end.empty(); }
};

// The commonest syntaxes. syntaxes.h has the others.

inline constexpr CallSyntax kQwenJsonCalls{
    .trigger = "<tool_call>",
    .between_calls = "\n",
    .before_name = "<tool_call>\n{\"name\": \"",
    .after_name = "\", \"arguments\": ",
    .after_arguments = "}\n</tool_call>",
    .opening = "{",
    .closing = "}",
    .terminator = "</tool_call>",
};

inline constexpr CallSyntax kQwenXmlCalls{
    .trigger = "<tool_call>",
    .between_calls = "\n",
    .before_name = "<tool_call>\n<function=",
    .after_name = ">\n",
    .after_arguments = "</function>\n</tool_call>",
    .form = ArgumentForm::kTagged,
    .tags = {"<parameter=", ">\n", ">\n", "\n</parameter>\n"},
    .may_end_reasoning = true,
    .opening = "<function=",
    .name_end = ">",
    .closing = "</function>",
    .terminator = "</tool_call>",
};

inline constexpr CallSyntax kLlamaCalls{
    .before_name = "{\"name\": \"",
    .after_name = "\", \"parameters\": ",
    .after_arguments = "}",
    .opening = "{",
    .closing = "}",
    .terminator = ";",
};

inline constexpr CallSyntax kGemmaCalls{
    .trigger = "<|tool_call>",
    .before_name = "<|tool_call>call:",
    .after_arguments = "<tool_call|>",
    .form = ArgumentForm::kGemma,
    .opening = "call:",
    .terminator = "<tool_call|>",
};

inline constexpr CallSyntax kDsmlCalls{
    .trigger = "<｜DSML｜tool_calls>",
    .before_calls = "<｜DSML｜tool_calls>\n",
    .between_calls = "\n",
    .after_calls = "\n</｜DSML｜tool_calls>",
    .before_name = "<｜DSML｜invoke name=\"",
    .after_name = "\">\n",
    .after_arguments = "</｜DSML｜invoke>",
    .form = ArgumentForm::kTagged,
    .tags = {"<｜DSML｜parameter name=\"", "\" string=\"true\">", "\" string=\"false\">",
             "</｜DSML｜parameter>\n"},
    .opening = "<｜DSML｜invoke name=",
    .name_end = ">",
    .closing = "</｜DSML｜invoke>",
    .terminator = "</｜DSML｜tool_calls>",
};

// The other syntax that has the same trigger, if there is one. Qwen's models write either inside
// <tool_call>, and some templates ask for one or the other by a variable.
const CallSyntax* sibling(const CallSyntax& syntax);

// reply = [reasoning_open REASONING reasoning_close] CONTENT [calls]
//
// White space may surround each part, and the prompt may have opened or closed the reasoning.
struct ReplySyntax {
  std::string_view reasoning_open, reasoning_close;  // Empty if the model does not reason.
  const CallSyntax* calls = nullptr;                 // Null if its calls, if any, are unknown.
  bool harmony = false;  // The reply is a series of messages instead: see harmony.h.

  // Whether a control token is a tag or a part of one, as "<|tool_call>" and "｜DSML｜" are. A
  // reply keeps the spelling of these tokens, and drops that of the others.
  bool uses(std::string_view spelling) const;
};

// By the tags that a chat template's source mentions. find_syntax() goes by what it prints.
ReplySyntax recognise_syntax(std::string_view template_source);

enum class ReplyStart : uint8_t {
  kUndecided,  // The model may open its reasoning, or answer at once.
  kReasoning,  // The prompt has opened the reasoning.
  kAnswer,     // The prompt has closed it, or the model has none.
};

// By the end of the prompt's text.
ReplyStart reply_start(const ReplySyntax& syntax, std::string_view prompt);

}  // namespace tessera
