#include "text/reply/sample_call.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "text/chat/chat_template.h"
#include "text/reply/parser.h"
#include "text/reply/syntaxes.h"

namespace tessera {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kValue = "sample-value";

constexpr std::string_view kTools = R"([{"type": "function", "function": {
  "name": "look_up", "description": "Looks a word up.",
  "parameters": {"type": "object", "required": ["word"],
                 "properties": {"word": {"type": "string", "description": "The word."},
                                "tongue": {"type": "string", "description": "Its language."}}}}}])";

// Some templates sort the arguments, and some print every value as a string.
constexpr std::string_view kMessages = R"([
  {"role": "user", "content": "Look it up."},
  {"role": "assistant", "content": "", "tool_calls": [{"id": "call00001", "type": "function",
    "function": {"name": "look_up", "arguments": {"tongue": "en", "word": "sample-value"}}}]},
  {"role": "tool", "tool_call_id": "call00001", "name": "look_up", "content": "Found."}])";

// Empty if the template fails.
std::string render(const ChatTemplate& chat_template, const Json& messages) {
  const Json tools = Json::parse(kTools);
  try {
    return chat_template.render({.messages = messages, .tools = &tools}).str();
  } catch (const TemplateError&) {
    return {};
  }
}

bool starts_with_call(std::string_view reply, const ReplySyntax& syntax, const Json& function) {
  const std::string name = function["name"];
  ReplyParser parser({.syntax = syntax,
                      .start = ReplyStart::kUndecided,
                      .tools = std::make_shared<const Json>(Json::object({{name, nullptr}})),
                      .parallel_calls = false,
                      .enforced = true});
  const ReplyPart call{ReplyPart::Kind::kCall, function["arguments"].dump(), name};
  return parser.push(reply) == std::vector{call};
}

// Whether its white space is the template's too, which matters to a grammar.
bool is_spelled_so(std::string_view reply, const CallSyntax& syntax) {
  return reply.starts_with(fmt::format("{}{}look_up{}{}", syntax.before_calls, syntax.before_name,
                                       syntax.after_name, syntax.tags.before_key));
}

}  // namespace

ReplySyntax find_syntax(const ChatTemplate& chat_template, std::string_view source) {
  const Json messages = Json::parse(kMessages);
  const std::string chat = render(chat_template, messages);
  ReplySyntax found = recognise_syntax(std::string(source) + chat);
  const size_t value = chat.find(kValue);
  if (value == std::string::npos) return found;

  // A call without a trigger has to come right after the prompt that asks for it.
  const std::string prompt = render(chat_template, Json::array({messages[0]}));
  const size_t after_prompt = std::ranges::mismatch(chat, prompt).in1 - chat.begin();
  const Json& function = messages[1]["tool_calls"][0]["function"];
  if (found.harmony && starts_with_call(chat.substr(after_prompt), found, function)) return found;
  found.calls = nullptr;
  if (found.harmony) return found;
  for (const CallSyntax* const syntax : kCallSyntaxes) {
    const size_t start =
        syntax->trigger.empty() ? after_prompt : chat.rfind(syntax->trigger, value);
    if (start == std::string::npos) continue;
    const std::string_view reply = std::string_view(chat).substr(start);
    if (starts_with_call(reply, {.calls = syntax}, function) &&
        (found.calls == nullptr || is_spelled_so(reply, *syntax)))
      found.calls = syntax;
  }
  return found;
}

Omissions find_omissions(const ChatTemplate& chat_template) {
  const auto omits = [&](const Json& messages, std::string_view text) {
    const std::string prompt = render(chat_template, messages);
    return !prompt.empty() && prompt.find(text) == std::string::npos;
  };
  Json messages = Json::parse(kMessages);
  if (render(chat_template, messages).find(kValue) == std::string::npos)
    return {.calls = omits(messages, kValue)};
  Json& calls = messages[1]["tool_calls"];
  calls.push_back(calls[0]);
  calls[1]["id"] = "call00002";
  calls[1]["function"]["arguments"]["word"] = "second-value";
  return {.tools = omits(Json::array({messages[0]}), "look_up"),
          .later_calls = omits(messages, "second-value")};
}

std::string describe_tools(const Json& tools, const CallSyntax& syntax) {
  std::string text = "You can call these tools:\n";
  for (const Json& tool : tools)
    text += tool.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
  return text + fmt::format("\nTo call one, write:\n{}{}TOOL_NAME{}{{\"ARGUMENT\": VALUE}}{}{}",
                            syntax.before_calls, syntax.before_name, syntax.after_name,
                            syntax.after_arguments, syntax.after_calls);
}

}  // namespace tessera
