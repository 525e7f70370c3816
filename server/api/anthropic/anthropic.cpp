#include "server/api/anthropic/anthropic.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "server/api/chat/content.h"
#include "server/api/chat/conversation.h"
#include "server/api/chat/options.h"
#include "server/api/chat/transcript.h"

namespace tessera::anthropic {
namespace {

// Claude Code's first system block. It changes between requests, so no prompt would hit the cache.
constexpr std::string_view kBillingHeader = "x-anthropic-billing-header:";

void read_system(const Field& system, Transcript& transcript) {
  if (!system) return;
  if (!system.json().is_array()) {
    if (!system.text().empty()) transcript.add_text("system", system.text());
    return;
  }
  for (size_t i = 0; i < system.size(); ++i) {
    const std::string& text = system.at(i)["text"].text();
    const bool billing = text.starts_with(kBillingHeader) && text.find('\n') == std::string::npos;
    if (!billing) transcript.add_text("system", text);
  }
}

// No template has a place for `is_error`.
void read_tool_result(const Field& block, Transcript& transcript, ChatImages& images) {
  const char* const verdict = block["is_error"].flag(false) ? "Error: " : "";
  transcript.add_result(text_or_empty(block["tool_use_id"]),
                        verdict + read_result(block["content"], images));
}

void read_block(const Field& block, const std::string& role, NonText policy, Transcript& transcript,
                ChatImages& images) {
  const std::string& type = block["type"].text();
  if (type == "tool_result" && role == "user") {
    read_tool_result(block, transcript, images);
  } else if (type == "tool_use" && role == "assistant") {
    transcript.add_call(text_or_empty(block["id"]), block["name"].text(),
                        read_arguments(block["input"]));
  } else if (type == "thinking" && role == "assistant") {
    transcript.add_reasoning(text_or_empty(block["thinking"]));
  } else if (type == "compaction") {  // The summary that stands for the messages before it.
    transcript.add_text(role, text_or_empty(block["content"]));
  } else {
    transcript.add_text(role, read_part(block, policy, images));
  }
}

void read_messages(const Field& messages, Transcript& transcript, ChatImages& images) {
  if (messages.size() == 0) messages.refuse("must hold at least one message");
  for (size_t i = 0; i < messages.size(); ++i) {
    const std::string& role = messages.at(i)["role"].one_of({"user", "assistant", "system"});
    const Field content = messages.at(i)["content"];
    if (!content || content.json().is_string()) {
      transcript.add_text(role, text_or_empty(content));
      continue;
    }
    const NonText policy = non_text_policy(messages, i);
    for (size_t j = 0; j < content.size(); ++j)
      read_block(content.at(j), role, policy, transcript, images);
  }
}

// A tool with a type of its own is one of Anthropic's, which only their models know.
void read_tools(const Field& body, Conversation& conversation) {
  const Field tools = body["tools"];
  for (size_t i = 0; tools && i < tools.size(); ++i) {
    const Field tool = tools.at(i);
    if (tool["type"] && tool["type"].text() == "function")
      tool["type"].refuse("is OpenAI's; here a tool is a 'name' with an 'input_schema'");
    if (!tool["type"] || tool["type"].text() == "custom")
      conversation.add_tool(read_tool(tool, "input_schema"));
  }
  const Field choice = body["tool_choice"];
  if (!choice) return;
  conversation.parallel_calls = !choice["disable_parallel_tool_use"].flag(false);
  const std::string& type = choice["type"].one_of({"auto", "any", "tool", "none"});
  if (type == "none") conversation.choice = ToolChoice::kNone;
  if (type == "any") conversation.choice = ToolChoice::kRequired;
  if (type == "tool") conversation.require_tool(choice, choice["name"].text());
}

Conversation read_conversation(const Field& body, const ServedModel& model) {
  refuse_any_of(body, {"instructions"});
  Conversation conversation{.body = body, .images = ChatImages(model), .thinking = false};
  Transcript transcript(conversation.messages);
  read_system(body["system"], transcript);
  read_messages(body["messages"], transcript, conversation.images);
  read_tools(body, conversation);
  read_options(conversation);
  read_continuation(conversation, /*by_default=*/true);
  return conversation;
}

}  // namespace

Job read_message(const Field& body, const ServedModel& model) {
  Job job = read_common_fields_for_one(body, model);
  body["max_tokens"].json();  // It is required.
  refuse_logprobs(body);
  read_limits(body, model, job.request);
  pose(read_conversation(body, model), model, job.request);
  job.writer = make_writer(model);
  return job;
}

std::string count_tokens(const Field& body, const ServedModel& model) {
  return fmt::format(R"({{"input_tokens":{}}})",
                     count_prompt_tokens(read_conversation(body, model), model));
}

}  // namespace tessera::anthropic
