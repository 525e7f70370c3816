#include "server/openai.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <ctime>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>

#include "server/limits.h"

namespace tessera::openai {
namespace {

using Int64 = std::numeric_limits<int64_t>;

// Below this, dividing by the temperature could overflow, and no other token would win anyway.
constexpr float kGreedyTemperature = 1e-5F;

uint64_t random_bits() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>()(source);
}

std::optional<uint64_t> read_seed(const Field& field) {
  if (field && field.json().is_number_unsigned()) return field.json().get<uint64_t>();
  const int64_t seed = field.integer(Int64::min(), Int64::max(), -1);
  if (seed == -1) return std::nullopt;  // What llama-server's clients send for "any".
  return static_cast<uint64_t>(seed);
}

std::vector<std::pair<Token, float>> read_logit_bias(const Field& field, int vocab) {
  if (!field) return {};
  std::map<Token, float> biases;
  for (const auto& [key, value] : field.object().get_ref<const Json::object_t&>()) {
    Token token = -1;
    const char* const end = key.data() + key.size();
    if (std::from_chars(key.data(), end, token).ptr != end || token < 0 || token >= vocab)
      field.refuse(fmt::format("must have token ids from 0 to {} as its keys, not {}", vocab - 1,
                               describe(key)));
    if (!value.is_number() || std::abs(value.get<double>()) > 100)
      field.refuse(
          fmt::format("must have numbers from -100 to 100 as its values, not {}", describe(value)));
    biases[token] = value.get<float>();
  }
  return {biases.begin(), biases.end()};
}

Sampling read_sampling(const Field& body, int vocab) {
  const float repetition_penalty = body["repetition_penalty"].number(0.01, 100, 1);
  Sampling sampling{
      .temperature = body["temperature"].number(0, 2, 1),
      .top_k = static_cast<int>(
          std::clamp<int64_t>(body["top_k"].integer(-1, Int64::max(), 0), 0, vocab)),
      .top_p = body["top_p"].number(0, 1, 1),
      .min_p = body["min_p"].number(0, 1, 0),
      .repeat_penalty = body["repeat_penalty"].number(0.01, 100, repetition_penalty),
      .presence_penalty = body["presence_penalty"].number(-2, 2, 0),
      .frequency_penalty = body["frequency_penalty"].number(-2, 2, 0),
      .bias = read_logit_bias(body["logit_bias"], vocab),
  };
  if (sampling.temperature < kGreedyTemperature || sampling.top_p == 0) sampling.temperature = 0;
  return sampling;
}

std::vector<std::string> read_stop_strings(const Field& field) {
  if (!field) return {};
  const auto read = [&field](const Json& stop) {
    if (!stop.is_string()) field.refuse("must be a string or an array of strings");
    if (stop.get_ref<const std::string&>().size() > kMaxStopBytes)
      field.refuse(fmt::format("may hold strings of at most {} bytes", kMaxStopBytes));
    return stop.get<std::string>();
  };
  if (!field.json().is_array()) return {read(field.json())};
  if (field.size() > kMaxStopStrings)
    field.refuse(fmt::format("may hold at most {} strings", kMaxStopStrings));
  std::vector<std::string> stops;
  for (const Json& stop : field.json()) stops.push_back(read(stop));
  return stops;
}

void refuse_constraints(const Field& body) {
  const Field format = body["response_format"];
  if (format && format["type"].text() != "text")
    refuse_unsupported(format, "with a type other than \"text\"");
  // What llama-server and vLLM call them.
  refuse_any_of(body, {"grammar", "json_schema", "structured_outputs", "guided_json",
                       "guided_regex", "guided_choice", "guided_grammar"});
}

// Other servers' settings. Front ends send them unasked, at the value that turns them off.
void refuse_foreign_sampling(const Field& body) {
  constexpr std::pair<std::string_view, int> kOff[] = {
      {"n_predict", -1}, {"min_tokens", 0},     {"typical_p", 1},
      {"mirostat", 0},   {"dry_multiplier", 0}, {"xtc_probability", 0}};
  for (const auto& [name, off] : kOff)
    if (const Field field = body[name]; field && field.json() != off) refuse_unsupported(field);
  refuse_any_of(body, {"stop_token_ids"});
}

std::string usage_json(const Usage& usage) {
  return fmt::format(R"({{"prompt_tokens":{},"completion_tokens":{},"total_tokens":{},)"
                     R"("prompt_tokens_details":{{"cached_tokens":{}}}}})",
                     usage.prompt_tokens, usage.completion_tokens,
                     usage.prompt_tokens + usage.completion_tokens, usage.cached_tokens);
}

Json string_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

}  // namespace

Job read_common_fields(const Field& body, const ServedModel& model) {
  if (body["model"]) body["model"].text();  // Any name will do.
  refuse_constraints(body);
  refuse_foreign_sampling(body);

  Job job{.stream = body["stream"].flag(false)};
  job.request.stop_strings = read_stop_strings(body["stop"]);
  Request& work = job.request.work;
  work.choices = static_cast<int>(body["n"].integer(1, kMaxChoicesPerPrompt, 1));
  work.sampling = read_sampling(body, model.vocab());
  for (const Token token : model.tokenizer.suppressed_tokens())
    if (token < model.vocab()) work.sampling.bias.emplace_back(token, -INFINITY);
  const std::optional<uint64_t> seed = read_seed(body["seed"]);
  work.sampling.seed = seed ? *seed : random_bits();
  work.prompts_share_seeds = seed.has_value();
  work.cache_prompt = body["cache_prompt"].flag(true);
  if (!body["ignore_eos"].flag(false)) work.stop_tokens = model.tokenizer.end_tokens();
  return job;
}

int read_max_tokens(const Field& field, int fallback) {
  return static_cast<int>(
      std::min<int64_t>(field.integer(0, Int64::max(), fallback), std::numeric_limits<int>::max()));
}

void refuse_unsupported(const Field& field, std::string_view detail) {
  field.refuse(fmt::format("is not supported{}{}", detail.empty() ? "" : " ", detail),
               "unsupported_parameter");
}

void refuse_any_of(const Field& body, std::initializer_list<std::string_view> fields) {
  for (const std::string_view name : fields) {
    const Field field = body[name];
    const bool asks_nothing = !field || field.json() == Json("") || field.json() == Json::array();
    if (!asks_nothing) refuse_unsupported(field);
  }
}

std::string token_name(std::string_view bytes) {
  if (to_valid_utf8(bytes) == bytes) return std::string(bytes);
  std::string name = "bytes:";
  for (const char byte : bytes) name += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
  return name;
}

Json finish_reason(const Delta& delta) {
  if (!delta.ending) return nullptr;
  return *delta.ending == Ending::kLength ? "length" : "stop";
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
      id_(fmt::format("{}-{:016x}{:016x}", names.id_prefix, random_bits(), random_bits())),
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
