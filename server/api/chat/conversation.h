// A chat as every dialect comes down to it, and its way to a prompt, a parser and a grammar.
#pragma once

#include <array>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/api/chat/images.h"
#include "server/api/chat/structured.h"
#include "server/api/generation.h"
#include "server/api/json.h"

namespace tessera {

struct Tool {
  Field source;
  std::string name;
  Json definition;  // As chat completions have it, which is what templates expect.
  const Json* parameters = nullptr;
  bool strict = false;
};

// `function` has a name, a description and `strict`, and its schema under `schema_key`.
Tool read_tool(const Field& function, std::string_view schema_key);

enum class ToolChoice : uint8_t { kNone, kAuto, kRequired };

inline constexpr std::array<std::string_view, 6> kEfforts = {"minimal", "low",   "medium",
                                                             "high",    "xhigh", "max"};

// The start of the reply, which the model continues.
struct Prefill {
  std::string reasoning;
  std::string answer;
  bool in_reasoning = false;  // The reasoning has not ended, so there is no answer yet.

  bool has_reasoning() const { return in_reasoning || !reasoning.empty(); }
};

// It refers to the request's body.
struct Conversation {
  Field body;
  ChatImages images;
  std::string messages_field = "messages";  // To blame for them.
  Json messages = Json::array();            // As templates expect them, but see image_references.h.
  bool add_generation_prompt = true;
  std::optional<Prefill> prefill;

  std::vector<Tool> tools;
  ToolChoice choice = ToolChoice::kAuto;
  std::vector<std::string> allowed_tools;  // Empty: all of them.
  bool parallel_calls = true;

  std::optional<AnswerFormat> answer;
  std::optional<bool> thinking;  // Absent: as the template likes.
  std::string effort;            // Likewise if empty.

  void add_tool(Tool tool);
  // Both refuse a name that no tool has.
  void allow_tool(const Field& source, const std::string& name);
  void require_tool(const Field& source, const std::string& name);
  void read_tool_choice(const Field& word);  // "none", "auto" or "required".
  void read_effort(const Field& field);      // It also turns thinking on or, with "none", off.

  // Whether a format or a call is required. Its grammar cannot start in the middle of an answer.
  bool dictates_answer() const { return answer || choice == ToolChoice::kRequired; }
  // Makes the last message the prefill. False unless it is the assistant's, and has no calls.
  bool continue_last_message();
};

// The prompt's tokens, even if they exceed the context. These throw ApiError.
size_t count_prompt_tokens(const Conversation& conversation, const ServedModel& model);
// Gives the request its prompt, its reply's format and any constraint.
void pose(const Conversation& conversation, const ServedModel& model, GenerationRequest& request);

}  // namespace tessera
