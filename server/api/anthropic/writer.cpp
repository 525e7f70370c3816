// Anthropic's /v1/messages: the reply.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>

#include "server/api/anthropic/anthropic.h"
#include "server/api/block_writer.h"
#include "server/api/openai/openai.h"

namespace tessera::anthropic {
namespace {

using Kind = ReplyPart::Kind;

const char* stop_reason(const Delta& reply) {
  if (reply.cut_off()) return "max_tokens";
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

// An unfinished call has no input.
std::string block_json(const ReplyPart& part) {
  if (part.kind == Kind::kText) return dump({{"type", "text"}, {"text", part.text}});
  if (part.kind == Kind::kReasoning)
    return dump({{"type", "thinking"}, {"thinking", part.text}, {"signature", ""}});
  const Json call = {{"type", "tool_use"}, {"id", random_id("toolu_")}, {"name", part.name}};
  return with_member(dump(call), "input", part.unfinished ? "{}" : std::string_view(part.text));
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
    std::vector<std::string> blocks;
    std::ranges::transform(choices.front().parts, std::back_inserter(blocks), block_json);
    return with_member(dump(whole), "content", fmt::format("[{}]", fmt::join(blocks, ",")));
  }

  std::string opening_events(const Usage& usage) override {
    Json empty = message({}, usage);
    empty["content"] = Json::array();
    return event("message_start", {{"message", empty}});
  }

  std::string keep_alive() override { return event("ping", Json::object()); }

  std::string closing_events(const Usage& usage) override {
    return event("message_delta", {{"delta", ending(reply())}, {"usage", usage_json(usage)}}) +
           event("message_stop", {{"timings", openai::timings(usage)}});
  }

  std::string error_event(const ApiError& error) override {
    return named_event("error", error_body(error));
  }

 private:
  // Less its content.
  Json message(const Delta& reply, const Usage& usage) const {
    Json message = {{"id", id()}, {"type", "message"}, {"role", "assistant"}, {"model", model_}};
    message.update(ending(reply));
    message["usage"] = usage_json(usage);
    return message;
  }

  std::string open_block(const ReplyPart& first_piece) override {
    const Json empty = parse_object(
        block_json({.kind = first_piece.kind, .name = first_piece.name, .unfinished = true}));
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

  std::string close_block(bool /*cut_off*/) override {
    return event("content_block_stop", {{"index", index()}});
  }

  std::string model_;
};

const char* error_type(int status) {
  switch (status) {
    case 401: return "authentication_error";
    case 403: return "permission_error";
    case 404: return "not_found_error";
    case 413: return "request_too_large";
    case 429: return "rate_limit_error";
    case 503: return "overloaded_error";
    default: return status >= 500 ? "api_error" : "invalid_request_error";
  }
}

}  // namespace

std::unique_ptr<ReplyWriter> make_writer(const ServedModel& model) {
  return std::make_unique<MessageWriter>(model);
}

std::string error_body(const ApiError& error) {
  // Claude Code looks for these words before it shortens its history.
  const std::string prefix =
      error.code() == "context_length_exceeded" ? "prompt is too long: " : "";
  const Json details = {{"type", error_type(error.status())}, {"message", prefix + error.what()}};
  return dump({{"type", "error"}, {"error", details}});
}

}  // namespace tessera::anthropic
