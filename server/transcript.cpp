#include "server/transcript.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/api_error.h"

namespace tessera {
namespace {

void add_line(Json& field, const std::string& text) {
  if (field.is_null()) field = "";
  auto& lines = field.get_ref<std::string&>();
  if (!lines.empty() && !text.empty()) lines += '\n';
  lines += text;
}

}  // namespace

std::string read_text_part(const Field& part, PartTypes types) {
  const std::string& type = part["type"].text();
  if (std::ranges::count(types, type) == 0)
    part["type"].refuse(fmt::format("is {}, but only text is supported, of type {}", describe(type),
                                    fmt::join(types, " or ")),
                        "unsupported_parameter");
  return part[type == "refusal" ? "refusal" : "text"].text();
}

std::string read_text_parts(const Field& content, PartTypes types) {
  if (content.json().is_string()) return content.text();
  if (!content.json().is_array()) content.refuse("must be a string or an array of content parts");
  std::string text;
  for (size_t i = 0; i < content.size(); ++i) {
    if (i > 0) text += '\n';
    text += read_text_part(content.at(i), types);
  }
  return text;
}

Json read_arguments(const Field& arguments) {
  if (!arguments.json().is_string()) return arguments.json();
  if (arguments.text().empty()) return Json::object();
  try {
    return parse_object(arguments.text());
  } catch (const ApiError&) {
    return arguments.json();  // A model's malformed call is still part of the history.
  }
}

void Transcript::add_text(std::string_view role, const std::string& text) {
  if (role == "system" && !messages_.empty() && messages_.back()["role"] != "system") role = "user";
  add_line(message(role)["content"], text);
}

void Transcript::add_reasoning(const std::string& text) {
  if (!text.empty()) add_line(message("assistant")["reasoning_content"], text);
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

Json& Transcript::message(std::string_view role) {
  if (messages_.empty() || messages_.back()["role"].get_ref<const std::string&>() != role)
    messages_.push_back({{"role", role}, {"content", ""}});
  return messages_.back();
}

}  // namespace tessera
