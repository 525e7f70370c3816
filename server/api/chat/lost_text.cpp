#include "server/api/chat/lost_text.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <string>

#include "server/api/chat/results.h"
#include "server/api/chat/transcript.h"
#include "text/reply/white_space.h"

namespace tessera {
namespace {

constexpr size_t kMaxExcerptBytes = 64;
constexpr std::string_view kLabelPrefix =
    "7355608";  // Digits survive escaping and changes of case.

// Empty if the template need not show it.
std::string_view text_of(const Json& message) {
  if (message.contains("tool_calls")) return {};
  return trim_space(message.at("content").get_ref<const std::string&>());
}

// The last stretch that no template escapes, if there is one. The start may be reasoning.
std::string_view excerpt(std::string_view text) {
  constexpr std::string_view kEscaped = "\"'\\<>[]&\t\r\n";
  if (const size_t last = text.find_last_not_of(kEscaped); last != std::string_view::npos) {
    text = text.substr(0, last + 1);
    text.remove_prefix(text.find_last_of(kEscaped) + 1);
  }
  return text.substr(text.size() - std::min(text.size(), kMaxExcerptBytes));
}

std::string label(size_t index) { return fmt::format("{}{:09}", kLabelPrefix, index); }

}  // namespace

bool plainly_shows_all(const MarkedText& prompt, const Json& messages) {
  if (!results_follow_calls(messages)) return false;
  std::string from_client;
  for (const MarkedText::Run& run : prompt.runs())
    if (run.mark != Mark::kNone) from_client += run.bytes;
  // Backwards, since the tools' descriptions mostly come first, and could match by chance.
  std::string_view earlier = from_client;
  for (size_t i = messages.size(); i-- > 0;) {
    const std::string_view wanted = excerpt(text_of(messages[i]));
    // Mistral's template moves the system message to the last turn.
    if (is_from(messages[i], "system"))
      return i == 0 && from_client.find(wanted) != std::string::npos;
    const size_t at = earlier.rfind(wanted);
    if (at == std::string_view::npos) return false;
    earlier = earlier.substr(0, at);
  }
  return true;
}

Json with_labels(Json messages) {
  for (size_t i = 0; i < messages.size(); ++i)
    if (!text_of(messages[i]).empty()) messages[i]["content"] = label(i);
  return messages;
}

bool shows_all_labels(std::string_view prompt, const Json& messages) {
  const size_t length = label(0).size();
  std::set<std::string_view> shown;
  for (size_t at = 0; (at = prompt.find(kLabelPrefix, at)) != std::string_view::npos; ++at)
    shown.insert(prompt.substr(at, length));
  for (size_t i = 0; i < messages.size(); ++i)
    if (!text_of(messages[i]).empty() && !shown.contains(label(i))) return false;
  return true;
}

}  // namespace tessera
