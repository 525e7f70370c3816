#include "text/chat/harmony_chat.h"

#include <nlohmann/json.hpp>

#include "text/reply/harmony.h"

namespace tessera::harmony {
namespace {

using Json = nlohmann::ordered_json;

// Null if there is none.
Json* member(Json* object, const char* key) {
  return object != nullptr && object->contains(key) ? &(*object)[key] : nullptr;
}

std::string* text_of(Json& object, const char* key) {
  Json* const value = member(&object, key);
  return value != nullptr ? value->get_ptr<std::string*>() : nullptr;
}

std::string as_text(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// A client that got the reasoning within the text sends it back there, and the template raises.
void separate_reasoning(Json& message) {
  std::string* const text = text_of(message, "content");
  if (text == nullptr || !text->starts_with(kSyntax.reasoning_open)) return;
  std::string reasoning = text->substr(kSyntax.reasoning_open.size());
  const size_t end = reasoning.find(kEnd);
  *text = end == std::string::npos ? "" : reasoning.substr(end + kEnd.size());
  message["reasoning_content"] = reasoning.substr(0, end);
}

// Before a call the template shows either of them as reasoning, and raises on both.
void join_text_to_reasoning(Json& message) {
  std::string* const text = text_of(message, "content");
  if (text == nullptr || text->empty()) return;
  for (const char* const key : {"reasoning_content", "thinking", "reasoning"}) {
    std::string* const reasoning = text_of(message, key);
    if (reasoning == nullptr || reasoning->empty()) continue;
    *reasoning += "\n\n" + *text;
    return text->clear();
  }
}

}  // namespace

void adapt_messages(Json& messages) {
  for (Json& message : messages) {
    const std::string* const role = text_of(message, "role");
    if (role == nullptr || *role != "assistant") continue;
    separate_reasoning(message);
    const Json* const calls = member(&message, "tool_calls");
    if (calls == nullptr) continue;
    if (calls->empty())
      message.erase("tool_calls");
    else
      join_text_to_reasoning(message);
  }
}

// The template adds a tool's description and a choice's default to strings, and so fails on others.
void adapt_tools(Json& tools) {
  for (Json& tool : tools) {
    Json* const function = member(&tool, "function");
    if (function == nullptr || !function->is_object()) continue;
    if (text_of(*function, "description") == nullptr) (*function)["description"] = "";
    Json* const properties = member(member(function, "parameters"), "properties");
    if (properties == nullptr) continue;
    for (Json& property : *properties) {
      Json* const usual = member(&property, "default");
      const bool is_choice = property.contains("enum") || property.contains("oneOf");
      if (is_choice && usual != nullptr && !usual->is_string()) *usual = as_text(*usual);
    }
  }
}

// The template prints any level. The model knows three, and always reasons.
void adapt_variables(Json& variables) {
  if (!variables.is_object()) return;
  const Json effort = variables.value("reasoning_effort", Json());
  const bool off = effort.is_null() && variables.value("enable_thinking", Json()) == Json(false);
  if (off || effort == "none" || effort == "minimal") variables["reasoning_effort"] = "low";
  if (effort == "xhigh" || effort == "max") variables["reasoning_effort"] = "high";
}

std::string describe_format(const Json& schema) {
  return "# Response Formats\n\n## response\n\n" + as_text(schema);
}

}  // namespace tessera::harmony
