#include "server/api/chat/history.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "server/api/chat/results.h"
#include "server/api/chat/transcript.h"
#include "text/reply/white_space.h"

namespace tessera {
namespace {

// Joins the system messages at the start, and gives the later ones to the user. Agents send those,
// and Qwen3.8's template raises on them.
Json keep_one_system_message(Json messages) {
  Json rewritten = Json::array();
  Transcript transcript(rewritten);
  auto next = messages.begin();
  for (; next != messages.end() && is_from(*next, "system"); ++next) transcript.add_message(*next);
  for (; next != messages.end(); ++next) {
    if (is_from(*next, "system")) (*next)["role"] = "user";
    rewritten.push_back(std::move(*next));
  }
  return rewritten;
}

// Some clients write a tool's result into a message of the user's, and Qwen's templates know it.
bool is_question(const Json& message) {
  return is_from(message, "user") && !trim_start(message["content"].get_ref<const std::string&>())
                                          .starts_with("<tool_response>");
}

// Qwen3.5 wants a question, and Mistral wants it first. A shortened history may have none.
Json start_with_user(Json messages) {
  const auto first = std::find_if(messages.begin(), messages.end(),
                                  [](const Json& message) { return !is_from(message, "system"); });
  if (first == messages.end() || !is_question(*first))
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
    const bool silent = !calling && is_from(message, "assistant") && message["content"] == Json("");
    if (silent) message = unsaid;
    finished.push_back(std::move(message));
  }
  return finished;
}

// For a template that lacks the role.
Json give_to_user(Json messages, std::string_view role) {
  for (Json& message : messages)
    if (is_from(message, role)) message["role"] = "user";
  return join_neighbours(std::move(messages));
}

// Each is applied on top of those before it.
constexpr Json (*kRepairs[])(Json) = {
    keep_one_system_message, start_with_user,      join_neighbours,
    pair_results_with_calls,
    join_neighbours,  // A result that moved may have stood between two messages of one role.
    renumber_calls,          split_parallel_calls, finish_interrupted_turns,
};

}  // namespace

bool offer_repairs(const Json& messages, const std::function<bool(const Json&)>& accept) {
  Json latest = messages;
  const auto offer = [&](const Json& repaired) { return repaired != latest && accept(repaired); };
  for (const auto repair : kRepairs) {
    Json repaired = repair(latest);
    if (offer(repaired)) return true;
    latest = std::move(repaired);
  }
  // A template that lacks one of these roles may well have the other.
  if (offer(give_to_user(latest, "system"))) return true;
  Json without_results = give_to_user(latest, "tool");
  if (without_results == latest) return false;
  latest = std::move(without_results);
  return accept(latest) || offer(give_to_user(latest, "system"));
}

Json as_one_message(const Json& messages) {
  std::string lines;
  for (const Json& message : messages)
    add_line(lines, fmt::format("{}: {}", message["role"].get<std::string>(),
                                message["content"].get<std::string>()));
  return Json::array({{{"role", "user"}, {"content", std::move(lines)}}});
}

}  // namespace tessera
