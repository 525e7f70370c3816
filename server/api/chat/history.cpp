#include "server/api/chat/history.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "server/api/chat/transcript.h"

namespace tessera {
namespace {

// Qwen3.5 wants a question, and Mistral wants it first. A shortened history may have none.
Json start_with_user(Json messages) {
  const auto first = std::find_if(messages.begin(), messages.end(),
                                  [](const Json& message) { return !is_from(message, "system"); });
  if (first == messages.end() || !is_from(*first, "user"))
    messages.insert(first, Json{{"role", "user"}, {"content", ""}});
  return messages;
}

Json join_neighbours(Json messages) {
  Json joined = Json::array();
  Transcript transcript(joined);
  for (Json& message : messages) transcript.add_message(std::move(message));
  return joined;
}

// Mistral wants nine letters or digits.
Json renumber_calls(Json messages) {
  std::map<std::string, size_t> numbers;
  const auto renumber = [&](Json& id) {
    id = fmt::format("{:09}", numbers.emplace(dump(id), numbers.size()).first->second);
  };
  for (Json& message : messages) {
    if (is_from(message, "tool")) renumber(message["tool_call_id"]);
    if (message.contains("tool_calls"))
      for (Json& call : message["tool_calls"]) renumber(call["id"]);
  }
  return messages;
}

// Llama 3 wants one call in a message. Each is followed by its result.
Json split_parallel_calls(Json messages) {
  Json split = Json::array();
  for (auto next = messages.begin(); next != messages.end();) {
    Json message = std::move(*next++);
    if (!message.contains("tool_calls")) {
      split.push_back(std::move(message));
      continue;
    }
    std::multimap<Json, Json> results;
    for (; next != messages.end() && is_from(*next, "tool"); ++next)
      results.emplace(next->value("tool_call_id", Json()), *next);
    const Json calls = std::move(message["tool_calls"]);
    for (const Json& call : calls) {
      message["tool_calls"] = Json::array({call});
      split.push_back(std::exchange(message, {{"role", "assistant"}, {"content", ""}}));
      if (const auto [own, end] = results.equal_range(call.value("id", Json())); own != end)
        split.push_back(std::move(results.extract(own).mapped()));
    }
    for (auto& [id, result] : results) split.push_back(std::move(result));
  }
  return split;
}

// Mistral wants some words from the assistant between two messages of the user's.
Json finish_interrupted_turns(Json messages) {
  const Json unsaid = {{"role", "assistant"}, {"content", "..."}};
  Json finished = Json::array();
  bool calling = false;
  for (Json& message : messages) {
    if (calling && is_from(message, "user")) finished.push_back(unsaid);
    calling = is_from(message, "tool") || message.contains("tool_calls");
    const bool silent = !calling && is_from(message, "assistant") && message["content"] == "";
    finished.push_back(silent ? unsaid : std::move(message));
  }
  return finished;
}

// For a template that lacks the role.
Json give_to_user(Json messages, std::string_view role) {
  for (Json& message : messages)
    if (is_from(message, role)) message["role"] = "user";
  return join_neighbours(std::move(messages));
}

constexpr HistoryRepair kRepairs[] = {
    start_with_user,
    join_neighbours,
    renumber_calls,
    split_parallel_calls,
    finish_interrupted_turns,
    [](Json messages) { return give_to_user(std::move(messages), "tool"); },
    [](Json messages) { return give_to_user(std::move(messages), "system"); },
};

}  // namespace

Json with_one_system_message(const Json& messages) {
  Json rewritten = Json::array();
  Transcript transcript(rewritten);
  auto next = messages.begin();
  for (; next != messages.end() && is_from(*next, "system"); ++next) transcript.add_message(*next);
  for (; next != messages.end(); ++next) {
    rewritten.push_back(*next);
    if (is_from(*next, "system")) rewritten.back()["role"] = "user";
  }
  return rewritten;
}

std::span<const HistoryRepair> history_repairs() { return kRepairs; }

}  // namespace tessera
