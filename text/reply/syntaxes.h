// The ways in which models write calls and reasoning. To add one, describe it and list it below.
#pragma once

#include "text/reply/syntax.h"

namespace tessera {

// Arguments in tags.

inline constexpr CallSyntax kSeedCalls{
    .trigger = "<seed:tool_call>",
    .between_calls = "\n",
    .before_name = "<seed:tool_call>\n<function=",
    .after_name = ">\n",
    .after_arguments = "</function>\n</seed:tool_call>",
    .form = ArgumentForm::kTagged,
    .tags = {"<parameter=", ">", ">", "</parameter>\n"},
    .opening = "<function=",
    .name_end = ">",
    .closing = "</function>",
    .terminator = "</seed:tool_call>",
};

inline constexpr CallSyntax kMiniMaxCalls{
    .trigger = "<minimax:tool_call>",
    .before_calls = "<minimax:tool_call>\n",
    .between_calls = "\n",
    .after_calls = "\n</minimax:tool_call>",
    .before_name = "<invoke name=\"",
    .after_name = "\">\n",
    .after_arguments = "</invoke>",
    .form = ArgumentForm::kTagged,
    .tags = {"<parameter name=\"", "\">", "\">", "</parameter>\n"},
    .opening = "<invoke name=",
    .name_end = ">",
    .closing = "</invoke>",
    .terminator = "</minimax:tool_call>",
};

inline constexpr CallSyntax kDeepSeek32Calls = [] {
  CallSyntax syntax = kDsmlCalls;
  syntax.trigger = "<｜DSML｜function_calls>";
  syntax.before_calls = "<｜DSML｜function_calls>\n";
  syntax.after_calls = "\n</｜DSML｜function_calls>";
  syntax.terminator = "</｜DSML｜function_calls>";
  return syntax;
}();

inline constexpr CallSyntax kGlm45Calls{
    .trigger = "<tool_call>",
    .between_calls = "\n",
    .before_name = "<tool_call>",
    .after_name = "\n",
    .after_arguments = "</tool_call>",
    .form = ArgumentForm::kTagged,
    .tags = {"<arg_key>", "</arg_key>\n<arg_value>", "</arg_key>\n<arg_value>", "</arg_value>\n"},
    .terminator = "</tool_call>",
};

inline constexpr CallSyntax kGlm47Calls{
    .trigger = "<tool_call>",
    .before_name = "<tool_call>",
    .after_arguments = "</tool_call>",
    .form = ArgumentForm::kTagged,
    .tags = {"<arg_key>", "</arg_key><arg_value>", "</arg_key><arg_value>", "</arg_value>"},
    .terminator = "</tool_call>",
};

inline constexpr CallSyntax kHy3Calls{
    .trigger = "<tool_calls:opensource>",
    .before_calls = "<tool_calls:opensource>\n",
    .between_calls = "\n",
    .after_calls = "\n</tool_calls:opensource>",
    .before_name = "<tool_call:opensource>",
    .after_name = "<tool_sep:opensource>\n",
    .after_arguments = "</tool_call:opensource>",
    .form = ArgumentForm::kTagged,
    .tags = {"<arg_key:opensource>", "</arg_key:opensource>\n<arg_value:opensource>",
             "</arg_key:opensource>\n<arg_value:opensource>", "</arg_value:opensource>\n"},
    .opening = "<tool_call:opensource>",
    .name_end = "<tool_sep:opensource>",
    .closing = "</tool_call:opensource>",
    .terminator = "</tool_calls:opensource>",
};

inline constexpr CallSyntax kMiniCpmCalls{
    .trigger = "<function name=",
    .between_calls = "\n",
    .before_name = "<function name=\"",
    .after_name = "\">",
    .after_arguments = "</function>",
    .form = ArgumentForm::kTagged,
    .tags = {"<param name=\"", "\">", "\">", "</param>", /*cdata=*/true},
    .name_end = ">",
    .closing = "</function>",
};

// Python's calls.

inline constexpr CallSyntax kLfm2Calls{
    .trigger = "<|tool_call_start|>",
    .before_calls = "<|tool_call_start|>[",
    .between_calls = ", ",
    .after_calls = "]<|tool_call_end|>",
    .form = ArgumentForm::kPython,
    .list_start = "[",
    .terminator = "] <|tool_call_end|>",
};

// A name, and then a JSON object.

inline constexpr CallSyntax kMistralCalls{
    .trigger = "[TOOL_CALLS]",
    .before_name = "[TOOL_CALLS]",
    .after_name = "[ARGS]",
    .name_end = "[ARGS]",
    .before_id = "[CALL_ID]",
};

inline constexpr CallSyntax kDeepSeekR1Calls{
    .trigger = "<｜tool▁calls▁begin｜>",
    .before_calls = "<｜tool▁calls▁begin｜>",
    .between_calls = "\n",
    .after_calls = "<｜tool▁calls▁end｜>",
    .before_name = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    .after_name = "\n```json\n",
    .after_arguments = "\n```<｜tool▁call▁end｜>",
    .opening = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    .name_end = "```json",
    .closing = "``` <｜tool▁call▁end｜>",
    .terminator = "<｜tool▁calls▁end｜>",
};

inline constexpr CallSyntax kDeepSeek31Calls{
    .trigger = "<｜tool▁calls▁begin｜>",
    .before_calls = "<｜tool▁calls▁begin｜>",
    .after_calls = "<｜tool▁calls▁end｜>",
    .before_name = "<｜tool▁call▁begin｜>",
    .after_name = "<｜tool▁sep｜>",
    .after_arguments = "<｜tool▁call▁end｜>",
    .opening = "<｜tool▁call▁begin｜>",
    .name_end = "<｜tool▁sep｜>",
    .closing = "<｜tool▁call▁end｜>",
    .terminator = "<｜tool▁calls▁end｜>",
};

inline constexpr CallSyntax kKimiCalls{
    .trigger = "<|tool_calls_section_begin|>",
    .before_calls = "<|tool_calls_section_begin|>",
    .after_calls = "<|tool_calls_section_end|>",
    .before_name = "<|tool_call_begin|>functions.",
    .after_name = ":0<|tool_call_argument_begin|>",
    .after_arguments = "<|tool_call_end|>",
    .opening = "<|tool_call_begin|>functions.",
    .name_end = "<|tool_call_argument_begin|>",
    .before_id = ":",
    .closing = "<|tool_call_end|>",
    .terminator = "<|tool_calls_section_end|>",
};

inline constexpr CallSyntax kFunctionaryCalls{
    .trigger = "<function=",
    .before_name = "<function=",
    .after_name = ">",
    .after_arguments = "</function>",
    .name_end = ">",
    .closing = "</function>",
};

inline constexpr CallSyntax kApertusCalls{
    .trigger = "<|tools_prefix|>",
    .before_calls = "<|tools_prefix|>[",
    .between_calls = ", ",
    .after_calls = "]<|tools_suffix|>",
    .before_name = "{\"",
    .after_name = "\": ",
    .after_arguments = "}",
    .list_start = "[",
    .opening = "{\"",
    .name_end = "\":",
    .closing = "}",
    .terminator = "] <|tools_suffix|>",
};

// JSON objects that hold the name.

constexpr CallSyntax json_list(std::string_view before, std::string_view after,
                               std::string_view terminator) {
  return {.trigger = before.substr(0, before.size() - 1),
          .before_calls = before,
          .between_calls = ", ",
          .after_calls = after,
          .before_name = "{\"name\": \"",
          .after_name = "\", \"arguments\": ",
          .after_arguments = "}",
          .list_start = "[",
          .opening = "{",
          .closing = "}",
          .terminator = terminator};
}

inline constexpr CallSyntax kMistralNemoCalls = json_list("[TOOL_CALLS][", "]", "]");
inline constexpr CallSyntax kGranite3Calls = json_list("<|tool_call|>[", "]", "]");
inline constexpr CallSyntax kAprielCalls =
    json_list("<tool_calls>[", "]</tool_calls>", "] </tool_calls>");
inline constexpr CallSyntax kNemotron2Calls =
    json_list("<TOOLCALL>[", "]</TOOLCALL>", "] </TOOLCALL>");

inline constexpr CallSyntax kCohereCalls{
    .trigger = "<|START_ACTION|>",
    .before_calls = "<|START_ACTION|>[\n    ",
    .between_calls = ",\n    ",
    .after_calls = "\n]<|END_ACTION|>",
    .before_name = R"({"tool_call_id": "0", "tool_name": ")",
    .after_name = "\", \"parameters\": ",
    .after_arguments = "}",
    .list_start = "[",
    .opening = "{",
    .name_key = "tool_name",
    .closing = "}",
    .terminator = "] <|END_ACTION|>",
};

inline constexpr CallSyntax kCommandRCalls{
    .trigger = "Action:\n```json",
    .before_calls = "Action:\n```json\n[\n    ",
    .between_calls = ",\n    ",
    .after_calls = "\n]```",
    .before_name = "{\n        \"tool_name\": \"",
    .after_name = "\",\n        \"parameters\": ",
    .after_arguments = "\n    }",
    .list_start = "[",
    .opening = "{",
    .name_key = "tool_name",
    .closing = "}",
    .terminator = "] ```",
};

inline constexpr CallSyntax kGigaChatCalls{
    .trigger = "<|function_call|>",
    .before_name = "<|function_call|>{\"name\": \"",
    .after_name = "\", \"arguments\": ",
    .after_arguments = "}",
    .opening = "{",
    .closing = "}",
};

// Where a template only mentions its tags, the first that fits is taken, so of those that share a
// trigger the one with more tags comes first.
inline constexpr const CallSyntax* kCallSyntaxes[] = {
    &kDsmlCalls,     &kDeepSeek32Calls,  &kGemmaCalls,      &kGlm45Calls,      &kGlm47Calls,
    &kQwenXmlCalls,  &kQwenJsonCalls,    &kSeedCalls,       &kMiniMaxCalls,    &kHy3Calls,
    &kMistralCalls,  &kMistralNemoCalls, &kDeepSeekR1Calls, &kDeepSeek31Calls, &kKimiCalls,
    &kApertusCalls,  &kGranite3Calls,    &kAprielCalls,     &kNemotron2Calls,  &kCohereCalls,
    &kGigaChatCalls, &kFunctionaryCalls, &kMiniCpmCalls,    &kLfm2Calls,       &kCommandRCalls,
    &kLlamaCalls,
};

struct ReasoningTags {
  std::string_view mention;  // What shows them in a template, or in what it prints.
  std::string_view open, close;
};

inline constexpr ReasoningTags kReasoningTags[] = {
    {"<channel|>", "<|channel>thought", "<channel|>"},
    {"seed:think>", "<seed:think>", "</seed:think>"},
    {"mm:think>", "<mm:think>", "</mm:think>"},
    {"think:opensource>", "<think:opensource>", "</think:opensource>"},
    {"[THINK]", "[THINK]", "[/THINK]"},
    {"<|START_THINKING|>", "<|START_THINKING|>", "<|END_THINKING|>"},
    {"<|inner_prefix|>", "<|inner_prefix|>", "<|inner_suffix|>"},
    {"[BEGIN FINAL RESPONSE]", "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"},
    {"think>", "<think>", "</think>"},
};

}  // namespace tessera
