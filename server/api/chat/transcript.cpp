#include "server/api/chat/transcript.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "server/api/chat/image_references.h"

namespace tessera {
namespace {

void extend(Json& field, const std::string& text) {
  if (field.is_null()) field = "";
  add_line(field.get_ref<std::string&>(), text);
}

}  // namespace

bool is_from(const Json& message, std::string_view role) {
  const auto own = message.find("role");
  return own != message.end() && own->is_string() && own->get_ref<const std::string&>() == role;
}

void add_line(std::string& lines, std::string_view text) {
  const bool by_image = lines.ends_with(kImageDelimiter) || text.starts_with(kImageDelimiter);
  if (!lines.empty() && !text.empty() && !by_image) lines += '\n';
  lines += text;
}

void Transcript::add_text(std::string_view role, const std::string& text) {
  if (role == "system" && !messages_.empty() && !is_from(messages_.back(), "system")) role = "user";
  extend(message(role)["content"], text);
}

void Transcript::add_reasoning(const std::string& text) {
  if (!text.empty()) extend(message("assistant")["reasoning_content"], text);
}

void Transcript::add_call(const std::string& id, const std::string& name, Json arguments) {
  Json call = {{"id", id}, {"type", "function"}};
  call["function"]["name"] = name;
  call["function"]["arguments"] = std::move(arguments);
  message("assistant")["tool_calls"].push_back(std::move(call));
}

void Transcript::add_result(const std::string& call_id, const std::string& text) {
  messages_.push_back({{"role", "tool"}, {"content", text}, {"tool_call_id", call_id}});
}

void Transcript::add_message(Json whole) {
  if (is_from(whole, "tool")) return messages_.push_back(std::move(whole));
  add_text(whole["role"].get<std::string>(), whole["content"].get<std::string>());
  if (!is_from(whole, "assistant")) return;
  add_reasoning(whole.value("reasoning_content", ""));
  for (Json& call : whole["tool_calls"]) messages_.back()["tool_calls"].push_back(std::move(call));
}

Json& Transcript::message(std::string_view role) {
  if (messages_.empty() || !is_from(messages_.back(), role))
    messages_.push_back({{"role", role}, {"content", ""}});
  return messages_.back();
}

}  // namespace tessera
