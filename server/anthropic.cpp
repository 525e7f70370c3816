#include "server/anthropic.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "server/block_writer.h"
#include "server/common_fields.h"
#include "server/conversation.h"
#include "server/openai.h"
#include "server/transcript.h"

namespace tessera::anthropic {
namespace {

using Kind = ReplyPart::Kind;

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

// A client's own search for tools answers with references to them. All of `tools` is shown anyway.
std::string read_result(const Field& content) {
  if (!content || content.json().is_string()) return content ? content.text() : "";
  std::string text;
  for (size_t i = 0; i < content.size(); ++i) {
    const Field block = content.at(i);
    if (i > 0) text += '\n';
    text += block["type"].text() == "tool_reference"
                ? fmt::format("The tool {} can now be called.", block["tool_name"].text())
                : read_text_part(block, {"text"});
  }
  return text;
}

void read_block(const Field& block, const std::string& role, Transcript& transcript) {
  const std::string& type = block["type"].text();
  if (type == "text") {
    transcript.add_text(role, block["text"].text());
  } else if (type == "tool_result" && role == "user") {
    transcript.add_result(block["tool_use_id"].text(), read_result(block["content"]));
  } else if (type == "tool_use" && role == "assistant") {
    transcript.add_call(block["id"].text(), block["name"].text(), block["input"].object());
  } else if (type == "thinking" && role == "assistant") {
    transcript.add_reasoning(block["thinking"].text());
  } else if (type != "redacted_thinking") {
    refuse_unsupported(block["type"], fmt::format("as {} from the {}", describe(type), role));
  }
}

void read_messages(const Field& messages, Transcript& transcript) {
  if (messages.size() == 0) messages.refuse("must hold at least one message");
  for (size_t i = 0; i < messages.size(); ++i) {
    const std::string& role = messages.at(i)["role"].one_of({"user", "assistant", "system"});
    const Field content = messages.at(i)["content"];
    if (content.json().is_string())
      transcript.add_text(role, content.text());
    else
      for (size_t j = 0; j < content.size(); ++j) read_block(content.at(j), role, transcript);
  }
}

// A last message from the assistant is the start of the answer.
void take_prefill(Conversation& conversation) {
  Json& messages = conversation.messages;
  if (messages.size() < 2) return;
  const Json& last = messages.back();
  if (last["role"] != "assistant" || last.contains("tool_calls")) return;
  conversation.prefill = last["content"].get<std::string>();
  if (!conversation.prefill.empty()) conversation.thinking = false;
  messages.erase(messages.size() - 1);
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

Conversation read_conversation(const Field& body) {
  refuse_any_of(body, {"mcp_servers", "container"});
  Conversation conversation{.body = body};
  Transcript transcript(conversation.messages);
  read_system(body["system"], transcript);
  read_messages(body["messages"], transcript);
  read_tools(body, conversation);

  const Field output = body["output_config"];
  const Field format = output["format"] ? output["format"] : body["output_format"];
  conversation.answer = read_answer_format(format, format["schema"]);
  conversation.thinking = body["thinking"] && body["thinking"]["type"].text() != "disabled";
  if (*conversation.thinking) conversation.read_effort(output["effort"]);
  take_prefill(conversation);
  return conversation;
}

const char* stop_reason(const Delta& reply) {
  if (reply.ending == Ending::kLength) return "max_tokens";
  if (reply.calls > 0) return "tool_use";
  return reply.ending == Ending::kStopString ? "stop_sequence" : "end_turn";
}

Json ending(const Delta& reply) {
  if (!reply.ending) return {{"stop_reason", nullptr}, {"stop_sequence", nullptr}};
  const std::string_view reason = stop_reason(reply);
  return {{"stop_reason", reason},
          {"stop_sequence", reason == "stop_sequence" ? Json(reply.stop_string) : Json()}};
}

// Here the cached tokens are not among the input tokens.
Json usage_json(const Usage& usage) {
  return {{"input_tokens", usage.computed_tokens()},
          {"cache_creation_input_tokens", 0},
          {"cache_read_input_tokens", usage.cached_tokens},
          {"output_tokens", usage.completion_tokens}};
}

Json block_json(const ReplyPart& part) {
  if (part.kind == Kind::kText) return {{"type", "text"}, {"text", part.text}};
  if (part.kind == Kind::kReasoning)
    return {{"type", "thinking"}, {"thinking", part.text}, {"signature", ""}};
  return {{"type", "tool_use"},
          {"id", random_id("toolu_")},
          {"name", part.name},
          {"input", part.text.empty() ? Json::object() : parse_object(part.text)}};
}

std::string event(std::string_view type, const Json& fields) {
  Json data = {{"type", type}};
  data.update(fields);
  return named_event(type, dump(data));
}

class MessageWriter final : public BlockWriter {
 public:
  explicit MessageWriter(const ServedModel& model)
      : BlockWriter(random_id("msg_")), model_(model.name) {}

  std::string whole(const std::vector<Delta>& choices, const Usage& usage) override {
    Json whole = message(choices.front(), usage);
    whole["timings"] = openai::timings(usage);
    return dump(whole);
  }

  std::string opening_events(const Usage& usage) override {
    return event("message_start", {{"message", message({}, usage)}});
  }

  std::string closing_events(const Usage& usage) override {
    return event("message_delta", {{"delta", ending(reply())}, {"usage", usage_json(usage)}}) +
           event("message_stop", {{"timings", openai::timings(usage)}});
  }

  std::string error_event(const ApiError& error) override {
    return named_event("error", error_body(error));
  }

 private:
  Json message(const Delta& reply, const Usage& usage) const {
    Json message = {{"id", id()}, {"type", "message"}, {"role", "assistant"}, {"model", model_}};
    Json& content = message["content"] = Json::array();
    for (const ReplyPart& part : reply.parts) content.push_back(block_json(part));
    message.update(ending(reply));
    message["usage"] = usage_json(usage);
    return message;
  }

  std::string open_block(const ReplyPart& first_piece) override {
    const Json empty = block_json({.kind = first_piece.kind, .name = first_piece.name});
    return event("content_block_start", {{"index", index()}, {"content_block", empty}});
  }

  std::string extend_block(const ReplyPart& piece) override {
    const auto delta = [&](const char* type, const char* key) {
      const Json change = {{"type", type}, {key, piece.text}};
      return event("content_block_delta", {{"index", index()}, {"delta", change}});
    };
    if (piece.kind == Kind::kText) return delta("text_delta", "text");
    if (piece.kind == Kind::kReasoning) return delta("thinking_delta", "thinking");
    return delta("input_json_delta", "partial_json");
  }

  std::string close_block(const ReplyPart& /*block*/, bool /*cut_off*/) override {
    return event("content_block_stop", {{"index", index()}});
  }

  std::string model_;
};

const char* error_type(int status) {
  switch (status) {
    case 401: return "authentication_error";
    case 404: return "not_found_error";
    case 413: return "request_too_large";
    case 429: return "rate_limit_error";
    case 503: return "overloaded_error";
    default: return status >= 500 ? "api_error" : "invalid_request_error";
  }
}

}  // namespace

Job read_message(const Field& body, const ServedModel& model) {
  Job job = read_common_fields_for_one(body, model);
  body["max_tokens"].json();  // It is required.
  job.request.work.max_tokens = read_max_tokens(body["max_tokens"]);
  job.request.stop_strings = read_stop_strings(body["stop_sequences"]);
  pose(read_conversation(body), model, job.request);
  job.writer = std::make_unique<MessageWriter>(model);
  return job;
}

std::string count_tokens(const Field& body, const ServedModel& model) {
  return fmt::format(R"({{"input_tokens":{}}})",
                     count_prompt_tokens(read_conversation(body), model));
}

std::string error_body(const ApiError& error) {
  // Claude Code looks for these words before it shortens its history.
  const std::string prefix =
      error.code() == "context_length_exceeded" ? "prompt is too long: " : "";
  const Json details = {{"type", error_type(error.status())}, {"message", prefix + error.what()}};
  return dump({{"type", "error"}, {"error", details}});
}

}  // namespace tessera::anthropic
