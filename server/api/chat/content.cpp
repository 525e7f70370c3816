#include "server/api/chat/content.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "server/api/chat/image_file.h"
#include "server/api/chat/images.h"
#include "server/api/chat/transcript.h"

namespace tessera {
namespace {

constexpr std::string_view kTextTypes[] = {"text", "input_text", "output_text", "reasoning_text",
                                           "summary_text"};

// Empty if `value` is no object with a type.
std::string_view type_of(const Json& value) {
  const auto type = value.find("type");
  if (type == value.end() || !type->is_string()) return {};
  return type->get_ref<const std::string&>();
}

bool is_instruction(const Json& item) {
  return is_from(item, "system") || is_from(item, "developer");
}

bool holds_result(const Json& item) {
  if (is_from(item, "tool") || is_from(item, "function") || type_of(item).ends_with("_output"))
    return true;
  const auto blocks = item.find("content");
  return blocks != item.end() && std::any_of(blocks->begin(), blocks->end(), [](const Json& block) {
           return type_of(block) == "tool_result";
         });
}

// Nothing for a part that holds no text.
std::optional<std::string> text_of(const Field& part, NonText policy, ChatImages& images) {
  if (part.json().is_string()) return part.text();
  const std::string& type = part["type"].text();
  if (std::ranges::count(kTextTypes, type) > 0) return text_or_empty(part["text"]);
  if (type == "refusal") return text_or_empty(part["refusal"]);
  if (type == "search_result") return read_content(part["content"], policy, images);
  if (type == "document" && text_or_empty(part["source"]["type"]) == "text")
    return text_or_empty(part["source"]["data"]);
  // A client's own search for tools answers with these. All of `tools` is shown anyway.
  if (type == "tool_reference")
    return fmt::format("The tool {} can now be called.", part["tool_name"].text());
  return std::nullopt;
}

}  // namespace

NonText non_text_policy(const Field& history, size_t index) {
  const Json& items = history.array();
  if (is_from(items[index], "assistant")) return NonText::kSkipped;
  if (is_instruction(items[index])) return NonText::kRefused;
  // Where a result cannot hold an image, agents send it as the user's next message.
  if (holds_result(items[index]) || (index > 0 && holds_result(items[index - 1])))
    return NonText::kNoted;
  const auto later = items.begin() + static_cast<ptrdiff_t>(index) + 1;
  return std::all_of(later, items.end(), is_instruction) ? NonText::kRefused : NonText::kNoted;
}

std::string text_or_empty(const Field& field) { return field ? field.text() : ""; }

std::string read_part(const Field& part, NonText policy, ChatImages& images) {
  if (std::optional<std::string> text = text_of(part, policy, images)) return std::move(*text);
  if (policy == NonText::kSkipped) return {};
  const bool is_image = is_image_type(part["type"].text());
  if (is_image && images.supported())
    return policy == NonText::kInResult ? images.add_or_note(part) : images.add(part);
  const std::string type = describe(part["type"].json());
  if (policy != NonText::kRefused)
    return fmt::format("[A part of type {} is left out: this model reads only text{}.]", type,
                       images.supported() ? " and images" : "");
  const char* const reason =
      images.supported() ? "only text and images are supported"
      : is_image ? "only text is supported: no vision encoder is loaded. Serve a model that has "
                   "one, with its projector in --mmproj if it is a GGUF file"
                 : "only text is supported";
  part["type"].refuse(fmt::format("is {}, but {}", type, reason), "unsupported_parameter");
}

std::string read_content(const Field& content, NonText policy, ChatImages& images) {
  if (!content || content.json().is_string()) return text_or_empty(content);
  if (!type_of(content.json()).empty()) return read_part(content, policy, images);
  if (!content.json().is_array()) content.refuse("must be a string or an array of content parts");
  std::string text;
  for (size_t i = 0; i < content.size(); ++i)
    add_line(text, read_part(content.at(i), policy, images));
  return text;
}

std::string read_result(const Field& content, ChatImages& images) {
  if (!content || content.json().is_string()) return text_or_empty(content);
  const Json& value = content.json();
  const auto is_part = [](const Json& item) { return item.is_string() || !type_of(item).empty(); };
  if (!value.is_array() || !std::all_of(value.begin(), value.end(), is_part)) return dump(value);
  return read_content(content, NonText::kInResult, images);
}

Json read_arguments(const Field& arguments) {
  Json value = arguments ? arguments.json() : Json();
  // The APIs have them as a string of JSON, which some clients encode a second time.
  for (int level = 0; level < 2 && value.is_string(); ++level)
    if (std::optional<Json> parsed = parse_arguments(value.get_ref<const std::string&>()))
      value = std::move(*parsed);
  if (value.is_object()) return value;
  if (value.is_null() || value == Json("")) return Json::object();
  return {{"invalid_arguments", std::move(value)}};
}

}  // namespace tessera
