#include "server/api/chat/results.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>
#include <vector>

#include "server/api/chat/transcript.h"

namespace tessera {
namespace {

Json id_of(const Json& call) { return call.value("id", Json()); }
Json id_answered_by(const Json& result) { return result.value("tool_call_id", Json()); }

class Pairing {
 public:
  // A message, and those after it up to the assistant's next.
  void add_turn(Json::iterator first, const Json::iterator& last) {
    Json calls = Json::array();
    if (is_from(*first, "assistant")) {
      calls = first->value("tool_calls", calls);
      paired_.push_back(std::move(*first++));
    }
    std::vector<Json> rest(std::make_move_iterator(first), std::make_move_iterator(last));
    const std::vector<bool> answers = match(calls, rest);
    for (size_t i = 0; i < rest.size(); ++i)
      if (answers[i]) paired_.push_back(std::move(rest[i]));
    for (size_t i = 0; i < rest.size(); ++i) {
      if (answers[i]) continue;
      if (is_from(rest[i], "tool")) add_call_for(rest[i]);
      paired_.push_back(std::move(rest[i]));
    }
  }

  Json take() { return std::move(paired_); }

 private:
  // Which of `messages` answer one of `calls`. Those get its id.
  std::vector<bool> match(Json& calls, std::vector<Json>& messages) {
    std::multimap<Json, Json*> by_id;
    for (Json& call : calls) by_id.emplace(id_of(call), &call);
    std::vector<bool> answers(messages.size());
    for (size_t i = 0; i < messages.size(); ++i) {
      if (!is_from(messages[i], "tool")) continue;
      const auto [own, end] = by_id.equal_range(id_answered_by(messages[i]));
      answers[i] = own != end;
      if (answers[i]) *by_id.extract(own).mapped() = nullptr;
    }
    size_t next = 0;
    const auto is_unknown = [&](size_t i) {
      return !answers[i] && is_from(messages[i], "tool") &&
             !unanswered_.contains(id_answered_by(messages[i]));
    };
    for (Json& call : calls) {
      if (call.is_null()) continue;
      while (next < messages.size() && !is_unknown(next)) ++next;
      if (next == messages.size()) {
        unanswered_[id_of(call)] = call;
      } else {
        messages[next]["tool_call_id"] = id_of(call);
        answers[next] = true;
      }
    }
    return answers;
  }

  void add_call_for(const Json& result) {
    const Json id = id_answered_by(result);
    Json call = {{"id", id}, {"type", "function"}};
    call["function"] = {{"name", result.value("name", "unknown")}, {"arguments", Json::object()}};
    if (auto earlier = unanswered_.extract(id)) call = std::move(earlier.mapped());
    paired_.push_back(
        {{"role", "assistant"}, {"content", ""}, {"tool_calls", Json::array({call})}});
  }

  Json paired_ = Json::array();
  std::map<Json, Json> unanswered_;  // The calls of earlier turns, by id.
};

}  // namespace

bool results_follow_calls(const Json& messages) {
  std::set<Json> ids;
  for (const Json& message : messages) {
    if (is_from(message, "tool")) {
      if (!ids.contains(id_answered_by(message))) return false;
      continue;
    }
    ids.clear();
    if (message.contains("tool_calls"))
      for (const Json& call : message["tool_calls"]) ids.insert(id_of(call));
  }
  return true;
}

Json pair_results_with_calls(Json messages) {
  Pairing pairing;
  for (auto first = messages.begin(); first != messages.end();) {
    const auto last = std::find_if(first + 1, messages.end(), [](const Json& message) {
      return is_from(message, "assistant");
    });
    pairing.add_turn(std::exchange(first, last), last);
  }
  return pairing.take();
}

}  // namespace tessera
