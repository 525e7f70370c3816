#include "server/openai.h"

#include <fmt/format.h>

#include <ctime>
#include <nlohmann/json.hpp>

namespace tessera::openai {
namespace {

std::string usage_json(const Usage& usage) {
  return fmt::format(R"({{"prompt_tokens":{},"completion_tokens":{},"total_tokens":{},)"
                     R"("prompt_tokens_details":{{"cached_tokens":{}}},)"
                     R"("completion_tokens_details":{{"reasoning_tokens":{}}}}})",
                     usage.prompt_tokens, usage.completion_tokens,
                     usage.prompt_tokens + usage.completion_tokens, usage.cached_tokens,
                     usage.reasoning_tokens);
}

Json string_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

}  // namespace

std::string token_name(std::string_view bytes) {
  if (to_valid_utf8(bytes) == bytes) return std::string(bytes);
  std::string name = "bytes:";
  for (const char byte : bytes) name += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
  return name;
}

Json finish_reason(const Delta& delta) {
  if (!delta.ending) return nullptr;
  if (*delta.ending == Ending::kLength) return "length";
  return delta.calls > 0 ? "tool_calls" : "stop";
}

std::string error_body(const ApiError& error) {
  const char* const type = error.status() >= 500   ? "server_error"
                           : error.status() == 429 ? "rate_limit_error"
                                                   : "invalid_request_error";
  return dump({{"error",
                {{"message", error.what()},
                 {"type", type},
                 {"param", string_or_null(error.param())},
                 {"code", string_or_null(error.code())}}}});
}

Writer::Writer(Names names, const Field& body, const ServedModel& model)
    : names_(names),
      id_(random_id(names.id_prefix)),
      model_(dump(model.name)),
      created_(std::time(nullptr)),
      include_usage_(body["stream_options"]["include_usage"].flag(false)) {}

std::string Writer::opening(std::string_view object) const {
  return fmt::format(R"({{"id":"{}","object":"{}","created":{},"model":{})", id_, object, created_,
                     model_);
}

std::string Writer::whole(const std::vector<Delta>& choices, const Usage& usage) {
  std::string list;
  for (const Delta& choice : choices)
    list += (list.empty() ? "" : ",") + dump(whole_choice(choice));
  return fmt::format(R"({},"choices":[{}],"usage":{}}})", opening(names_.whole_object), list,
                     usage_json(usage));
}

std::string Writer::chunk(const Json& choice) const {
  return fmt::format("data: {},\"choices\":[{}]{}}}\n\n", opening(names_.chunk_object),
                     dump(choice), include_usage_ ? R"(,"usage":null)" : "");
}

std::string Writer::closing_events(const Usage& usage) {
  const char* const done = "data: [DONE]\n\n";
  if (!include_usage_) return done;
  return fmt::format("data: {},\"choices\":[],\"usage\":{}}}\n\n{}", opening(names_.chunk_object),
                     usage_json(usage), done);
}

std::string Writer::error_event(const ApiError& error) {
  return fmt::format("data: {}\n\n", error_body(error));
}

}  // namespace tessera::openai
