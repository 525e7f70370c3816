#include "text/reply/sample_call.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "text/chat/chat_template.h"
#include "text/reply/parser.h"

namespace tessera {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kValue = "sample-value";

constexpr std::string_view kTools = R"([{"type": "function", "function": {
  "name": "look_up", "description": "Looks a word up.",
  "parameters": {"type": "object", "required": ["word"],
                 "properties": {"word": {"type": "string", "description": "The word."}}}}}])";

constexpr std::string_view kMessages = R"([
  {"role": "user", "content": "Look it up."},
  {"role": "assistant", "content": "", "tool_calls": [{"id": "call00001", "type": "function",
    "function": {"name": "look_up", "arguments": {"word": "sample-value"}}}]},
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

bool starts_with_call(std::string_view reply, const CallSyntax& syntax, const Json& function) {
  const std::string name = function["name"];
  ReplyParser parser({.syntax = {.calls = &syntax},
                      .tools = std::make_shared<const Json>(Json::object({{name, nullptr}})),
                      .parallel_calls = false,
                      .enforced = true});
  const ReplyPart call{ReplyPart::Kind::kCall, function["arguments"].dump(), name};
  return parser.push(reply) == std::vector{call};
}

}  // namespace

const CallSyntax* confirm_calls(const CallSyntax* guess, const ChatTemplate& chat_template) {
  if (guess == nullptr) return nullptr;
  const Json messages = Json::parse(kMessages);
  const std::string chat = render(chat_template, messages);
  const size_t value = chat.find(kValue);
  if (value == std::string::npos) return guess;

  // A call without a trigger has to come right after the prompt that asks for it.
  size_t start = chat.rfind(guess->trigger, value);
  if (guess->trigger.empty()) {
    const std::string prompt = render(chat_template, Json::array({messages[0]}));
    start = std::ranges::mismatch(chat, prompt).in1 - chat.begin();
  }
  if (start == std::string::npos) return nullptr;
  const Json& function = messages[1]["tool_calls"][0]["function"];
  for (const CallSyntax* const syntax : {guess, sibling(*guess)})
    if (syntax != nullptr && starts_with_call(chat.substr(start), *syntax, function)) return syntax;
  return nullptr;
}

}  // namespace tessera
