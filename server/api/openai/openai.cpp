#include "server/api/openai/openai.h"

#include <fmt/format.h>

#include <ctime>
#include <nlohmann/json.hpp>

namespace tessera::openai {
namespace {

// The engine does not count by drafter, so these include the drafts that came from elsewhere.
std::string prediction_members(const Usage& usage) {
  if (!usage.has_prediction) return {};
  return fmt::format(R"(,"accepted_prediction_tokens":{},"rejected_prediction_tokens":{})",
                     usage.accepted_tokens, usage.drafted_tokens - usage.accepted_tokens);
}

std::string usage_json(const Usage& usage) {
  return fmt::format(R"({{"prompt_tokens":{},"completion_tokens":{},"total_tokens":{},)"
                     R"("prompt_tokens_details":{{"cached_tokens":{}}},)"
                     R"("completion_tokens_details":{{"reasoning_tokens":{}{}}}}})",
                     usage.prompt_tokens, usage.completion_tokens,
                     usage.prompt_tokens + usage.completion_tokens, usage.cached_tokens,
                     usage.reasoning_tokens, prediction_members(usage));
}

std::string timings_member(const Usage& usage) { return R"(,"timings":)" + dump(timings(usage)); }

double per_token(double ms, int64_t tokens) {
  return tokens > 0 ? ms / static_cast<double>(tokens) : 0;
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
  return delta.ending ? Json(delta.finish_reason()) : Json();
}

Json timings(const Usage& usage) {
  const Timings& took = usage.timings;
  Json timings = {{"cache_n", usage.cached_tokens},
                  {"prompt_n", usage.computed_tokens()},
                  {"prompt_ms", took.prompt_ms},
                  {"prompt_per_token_ms", per_token(took.prompt_ms, usage.computed_tokens())},
                  {"prompt_per_second", usage.prompt_per_second()},
                  {"predicted_n", usage.completion_tokens},
                  {"predicted_ms", took.generation_ms},
                  {"predicted_per_token_ms", per_token(took.generation_ms, took.later_tokens)},
                  {"predicted_per_second", usage.generated_per_second()}};
  if (usage.drafted_tokens > 0) {
    timings["draft_n"] = usage.drafted_tokens;
    timings["draft_n_accepted"] = usage.accepted_tokens;
  }
  return timings;
}

Json progress(const Delta& delta) {
  const PromptProgress progress = delta.progress.value_or(PromptProgress());
  return {
      {"total", progress.total},
      {"cache", progress.cached},
      {"processed", progress.processed},
      {"time_ms", std::chrono::duration_cast<std::chrono::milliseconds>(progress.elapsed).count()}};
}

std::string error_body(const ApiError& error) {
  const char* const type = error.status() >= 500   ? "server_error"
                           : error.status() == 429 ? "rate_limit_error"
                           : error.status() == 401 ? "authentication_error"
                                                   : "invalid_request_error";
  return dump({{"error",
                {{"message", error.what()},
                 {"type", type},
                 {"param", string_or_null(error.param())},
                 {"code", string_or_null(error.code())}}}});
}

Writer::Writer(Names names, const Field& body, const ServedModel& model)
    : ReplyWriter(random_id(names.id_prefix)),
      names_(names),
      model_(dump(model.name)),
      fingerprint_(dump(model.fingerprint)),
      created_(std::time(nullptr)),
      include_usage_(body["stream_options"]["include_usage"].flag(false)) {}

std::string Writer::opening(std::string_view object) const {
  return fmt::format(R"({{"id":"{}","object":"{}","created":{},"model":{},"system_fingerprint":{})",
                     id(), object, created_, model_, fingerprint_);
}

std::string Writer::whole(const std::vector<Delta>& choices, const Usage& usage) {
  std::string body = opening(names_.whole_object) + R"(,"choices":[)";
  for (const Delta& choice : choices) {
    if (&choice != &choices.front()) body += ',';
    body += dump_choice(choice);
  }
  body += fmt::format(R"(],"usage":{}{}}})", usage_json(usage), timings_member(usage));
  return verbose_.empty() ? body : with_member(std::move(body), "__verbose", verbose_);
}

std::string Writer::dump_choice(const Delta& choice) { return dump(whole_choice(choice)); }

std::string Writer::chunk(const Json& choice, const std::optional<Usage>& totals) const {
  std::string last_member = totals ? timings_member(*totals) : "";
  if (include_usage_) last_member = R"(,"usage":null)";  // The timings come with the usage.
  if (running_usage && (include_usage_ || !totals)) last_member += timings_member(*running_usage);
  return fmt::format("data: {},\"choices\":[{}]{}}}\n\n", opening(names_.chunk_object),
                     dump(choice), last_member);
}

std::string Writer::progress_chunk(const Json& choice, const Delta& delta) const {
  return fmt::format("data: {},\"choices\":[{}],\"prompt_progress\":{}}}\n\n",
                     opening(names_.chunk_object), dump(choice), dump(progress(delta)));
}

std::string Writer::closing_events(const Usage& usage) {
  const char* const done = "data: [DONE]\n\n";
  if (!include_usage_) return done;
  return fmt::format("data: {},\"choices\":[],\"usage\":{}{}}}\n\n{}", opening(names_.chunk_object),
                     usage_json(usage), timings_member(usage), done);
}

std::string Writer::error_event(const ApiError& error) {
  return fmt::format("data: {}\n\n", error_body(error));
}

}  // namespace tessera::openai
