#include "server/api/chat/image_references.h"

#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "server/api/chat/transcript.h"

namespace tessera {
namespace {

// Text, an image's index, text, and so on. It ends with text.
std::vector<std::string> split(const Json& content) {
  std::vector<std::string> pieces;
  std::string_view rest = content.get_ref<const std::string&>();
  for (size_t end = 0; (end = rest.find(kImageDelimiter)) != rest.npos; rest.remove_prefix(end + 1))
    pieces.emplace_back(rest.substr(0, end));
  pieces.emplace_back(rest);
  return pieces;
}

}  // namespace

std::string image_reference(size_t index) {
  return kImageDelimiter + std::to_string(index) + kImageDelimiter;
}

std::vector<size_t> referenced_images(const Json& messages) {
  std::vector<size_t> indices;
  for (const Json& message : messages) {
    const std::vector<std::string> pieces = split(message["content"]);
    for (size_t i = 1; i < pieces.size(); i += 2) indices.push_back(std::stoul(pieces[i]));
  }
  return indices;
}

void replace_references(Json& content, const std::map<size_t, std::string>& notes) {
  const std::vector<std::string> pieces = split(content);
  std::string text = pieces.front();
  for (size_t i = 1; i < pieces.size(); i += 2) {
    const size_t index = std::stoul(pieces[i]);
    add_line(text, notes.contains(index) ? notes.at(index) : image_reference(index));
    add_line(text, pieces[i + 1]);
  }
  content = std::move(text);
}

Json with_image_parts(Json messages) {
  for (Json& message : messages) {
    const std::vector<std::string> pieces = split(message["content"]);
    if (pieces.size() == 1) continue;
    Json& parts = message["content"] = Json::array();
    for (size_t i = 0; i < pieces.size(); ++i) {
      if (i % 2 == 1)
        parts.push_back({{"type", "image"}});
      else if (!pieces[i].empty())
        parts.push_back({{"type", "text"}, {"text", pieces[i]}});
    }
  }
  return messages;
}

Json give_images_to_user(Json messages) {
  Json given = Json::array();
  std::string waiting;
  const auto add_waiting = [&] {
    if (!waiting.empty())
      given.push_back({{"role", "user"}, {"content", std::exchange(waiting, {})}});
  };
  for (Json& message : messages) {
    if (is_from(message, "user")) {
      message["content"].get_ref<std::string&>().insert(0, std::exchange(waiting, {}));
    } else if (is_from(message, "assistant")) {
      add_waiting();
    } else {
      const std::vector<std::string> pieces = split(message["content"]);
      std::string text;
      for (size_t i = 0; i < pieces.size(); ++i) {
        add_line(text, i % 2 == 0 ? pieces[i] : "[The image follows.]");
        if (i % 2 == 1) waiting += image_reference(std::stoul(pieces[i]));
      }
      message["content"] = std::move(text);
    }
    given.push_back(std::move(message));
  }
  add_waiting();
  return given;
}

}  // namespace tessera
