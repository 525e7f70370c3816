#include "server/api/common_fields.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>

#include "server/api/token_filter.h"
#include "server/limits.h"

namespace tessera {
namespace {

using Int64 = std::numeric_limits<int64_t>;

// Below this, dividing by the temperature could overflow, and no other token would win anyway.
constexpr float kGreedyTemperature = 1e-5F;
constexpr float kMaxBias = 100;

uint64_t random_bits() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>()(source);
}

std::optional<uint64_t> read_seed(const Field& field, int64_t fallback) {
  if (field && field.json().is_number_unsigned()) return field.json().get<uint64_t>();
  const int64_t seed = field.integer(Int64::min(), Int64::max(), fallback);
  if (seed == -1) return std::nullopt;  // What llama-server's clients send for "any".
  return static_cast<uint64_t>(seed);
}

// llama-server's clients write false to ban a token.
float read_bias(const Field& field, const Json& value) {
  if (value.is_boolean() && !value.get<bool>()) return -kMaxBias;
  if (!value.is_number() || std::abs(value.get<double>()) > kMaxBias)
    field.refuse(fmt::format("must have numbers from -{0} to {0} as its values, not {1}", kMaxBias,
                             describe(value)));
  return value.get<float>();
}

Token read_biased_token(const Field& field, const std::string& id, int vocab) {
  Token token = -1;
  const char* const end = id.data() + id.size();
  if (std::from_chars(id.data(), end, token).ptr != end || token < 0 || token >= vocab)
    field.refuse(fmt::format("must have token ids from 0 to {} as its keys, not {}", vocab - 1,
                             describe(id)));
  return token;
}

std::vector<Token> read_biased_tokens(const Field& field, const Json& key, size_t most,
                                      const ServedModel& model) {
  if (!key.is_string()) return {read_biased_token(field, dump(key), model.vocab())};
  try {
    return model.tokenizer.encode(key.get_ref<const std::string&>(), {.give_up_above = most});
  } catch (const TextTooLong&) {
    refuse_too_many_tokens(field);
  }
}

// OpenAI's object, or llama-server's array of pairs. A text stands for each of its tokens.
std::vector<std::pair<Token, float>> read_logit_bias(const Field& field, const ServedModel& model) {
  if (!field) return {};
  std::map<Token, float> biases;
  size_t tokens_left = kMaxTokenized;
  const auto add = [&](const Json& key, const Json& value) {
    const float bias = read_bias(field, value);
    const std::vector<Token> tokens = read_biased_tokens(field, key, tokens_left, model);
    tokens_left -= std::min(tokens_left, tokens.size());
    for (const Token token : tokens) biases[token] = bias;
  };
  if (!field.json().is_array()) {
    for (const auto& [key, value] : field.object().get_ref<const Json::object_t&>()) {
      if (!key.empty() && key.find_first_of("+-0123456789") != 0)
        add(key, value);
      else
        biases[read_biased_token(field, key, model.vocab())] = read_bias(field, value);
    }
    return {biases.begin(), biases.end()};
  }
  for (const Json& pair : field.json()) {
    if (!pair.is_array() || pair.size() != 2)
      field.refuse("must be an object, or an array of pairs of a token and its bias");
    add(pair[0], pair[1]);
  }
  return {biases.begin(), biases.end()};
}

// llama-server's penalty has a window, and vLLM's has none. Either one replaces both defaults.
void read_repeat_penalty(const Field& body, const RequestDefaults& usual, Sampling& sampling) {
  const Field windowed = body["repeat_penalty"], whole = body["repetition_penalty"];
  const auto read = [&](const Field& field, double fallback) {
    return field.number(kRepeatPenalties.least, kRepeatPenalties.most,
                        windowed || whole ? 1 : static_cast<float>(fallback));
  };
  const float in_window = read(windowed, usual.repeat_penalty);
  const float everywhere = read(whole, usual.repetition_penalty);
  if (in_window != 1 && everywhere != 1 && in_window != everywhere)
    whole.refuse("and 'repeat_penalty' differ: send only one of them");
  const int64_t last_n = body["repeat_last_n"].integer(-1, kWholeSequence, usual.repeat_last_n);
  sampling.repeat_penalty = in_window != 1 ? in_window : everywhere;
  if (in_window != 1 && last_n != -1) sampling.repeat_last_n = static_cast<int>(last_n);
}

std::vector<std::string> read_breakers(const Field& field, const RequestDefaults& usual) {
  if (!field) return usual.dry_sequence_breakers;
  if (field.size() > kMaxBreakers)
    field.refuse(fmt::format("may hold at most {} strings", kMaxBreakers));
  std::vector<std::string> texts(field.size());
  for (size_t i = 0; i < texts.size(); ++i) texts[i] = field.at(i).text();
  return texts;
}

// Clients send the other fields, with any values, even while DRY is off.
void read_dry(const Field& body, const ServedModel& model, Sampling& sampling) {
  const RequestDefaults& usual = model.defaults;
  const auto factor = [&](std::string_view name, double fallback) {
    return body[name].number(kDryFactors.least, kDryFactors.most, static_cast<float>(fallback));
  };
  const float multiplier = factor("dry_multiplier", usual.dry_multiplier);
  if (multiplier == 0) return;
  const float base = factor("dry_base", usual.dry_base);
  const int64_t last_n =
      body["dry_penalty_last_n"].integer(-1, Int64::max(), usual.dry_penalty_last_n);
  if (last_n == 0) return;
  sampling.dry = {
      .multiplier = multiplier,
      .base = base >= 1 ? base : static_cast<float>(usual.dry_base),
      .allowed_length = static_cast<int>(
          body["dry_allowed_length"].integer(0, kMaxDryMatch, usual.dry_allowed_length)),
      .last_n = last_n < 0 || last_n > kMaxDryTokens ? kMaxDryTokens : static_cast<int>(last_n)};
  const Field breakers = body["dry_sequence_breakers"];
  std::vector<std::string> texts = read_breakers(breakers, usual);
  std::erase(texts, "");
  for (std::string& text : texts) text.resize(std::min(text.size(), kMaxBreakerBytes));
  sampling.breakers = model.breakers.find(texts, model.vocab());
  if (!sampling.breakers) breakers.refuse("matches too many tokens");
}

Sampling read_sampling(const Field& body, const ServedModel& model) {
  const auto number = [&body](std::string_view name, Range range, double fallback) {
    return body[name].number(range.least, range.most, static_cast<float>(fallback));
  };
  const RequestDefaults& usual = model.defaults;
  Sampling sampling{{
      .temperature = number("temperature", kTemperatures, usual.temperature),
      .top_k = static_cast<int>(std::clamp<int64_t>(
          body["top_k"].integer(-1, Int64::max(), usual.top_k), 0, model.vocab())),
      .top_p = number("top_p", kProbabilities, usual.top_p),
      .min_p = number("min_p", kProbabilities, usual.min_p),
      .presence_penalty = number("presence_penalty", kAddedPenalties, usual.presence_penalty),
      .frequency_penalty = number("frequency_penalty", kAddedPenalties, usual.frequency_penalty),
      .top_n_sigma = std::max(number("top_n_sigma", kSigmas, usual.top_n_sigma), 0.0F),
      .typical_p = number("typical_p", kProbabilities, usual.typical_p),
      .xtc_probability = number("xtc_probability", kProbabilities, usual.xtc_probability),
      .xtc_threshold = number("xtc_threshold", kProbabilities, usual.xtc_threshold),
  }};
  read_dry(body, model, sampling);
  sampling.bias = read_logit_bias(body["logit_bias"], model);
  read_repeat_penalty(body, usual, sampling);
  if (sampling.temperature < kGreedyTemperature || sampling.top_p == 0) sampling.temperature = 0;
  return sampling;
}

void read_endings(const Field& body, const ServedModel& model, GenerationRequest& request) {
  std::vector<Token>& stops = request.work.stop_tokens;
  if (const Field given = body["stop_token_ids"]) {
    if (given.size() > kMaxStopTokens)
      given.refuse(fmt::format("may hold at most {} tokens", kMaxStopTokens));
    stops = given.tokens(model.vocab());
  }
  if (!body["ignore_eos"].flag(false))
    for (const Token token : model.tokenizer.end_tokens()) stops.push_back(token);
  request.min_tokens = static_cast<int>(body["min_tokens"].integer(0, kNoTokenLimit, 0));
  request.line_limits = {
      static_cast<int>(body["n_indent"].integer(0, kNoTokenLimit, 0)),
      std::chrono::milliseconds(body["t_max_predict_ms"].integer(-1, kNoTokenLimit, 0))};
}

}  // namespace

void add_default_fields(Json& body, const ServedModel& model) {
  for (const auto& [name, value] : model.defaults.fields)
    if (Json& given = body[name]; given.is_null()) given = Json::parse(value);
}

void add_tenant_to_salt(Json& body, const std::string& tenant) {
  const Field field = Field::of(body)["cache_salt"];
  const std::string salt = field ? field.text() : "";
  if (salt.size() > kMaxSaltBytes)
    field.refuse(fmt::format("may hold at most {} bytes", kMaxSaltBytes));
  body["cache_salt"] = tenant + salt;
}

void read_cache_fields(const Field& body, Request& work) {
  work.cache_prompt = body["cache_prompt"].flag(true);
  if (const Field salt = body["cache_salt"]) work.cache_salt = salt.text();
}

Job read_common_fields(const Field& body, const ServedModel& model,
                       std::initializer_list<std::string_view> honoured) {
  if (body["model"]) body["model"].text();  // Any name will do.
  refuse_foreign_fields(body, honoured);

  Job job{.stream = body["stream"].flag(false)};
  job.request.stop_strings = read_stop_strings(body["stop"]);
  job.request.keep_stop_string = body["include_stop_str_in_output"].flag(false);
  job.request.keep_control_tokens = !body["skip_special_tokens"].flag(true);
  if (const Field format = body["reasoning_format"])
    job.request.reasoning_in_text = format.one_of({"auto", "deepseek", "none"}) == "none";
  Request& work = job.request.work;
  work.choices =
      static_cast<int>(body[body["n_cmpl"] ? "n_cmpl" : "n"].integer(1, kMaxChoicesPerPrompt, 1));
  work.sampling = read_sampling(body, model);
  for (const Token token : model.tokenizer.suppressed_tokens())
    if (token < model.vocab()) work.sampling.bias.emplace_back(token, -INFINITY);
  const std::optional<uint64_t> seed = read_seed(body["seed"], model.defaults.seed);
  work.sampling.seed = seed ? *seed : random_bits();
  work.prompts_share_seeds = seed.has_value();
  work.constraint = read_token_filter(body, model);
  read_cache_fields(body, work);
  work.report_progress = body["return_progress"].flag(false) && job.stream;
  job.running_usage = body["timings_per_token"].flag(false);
  read_endings(body, model, job.request);
  return job;
}

Job read_common_fields_for_one(const Field& body, const ServedModel& model) {
  Job job = read_common_fields(body, model);
  if (job.request.work.choices > 1) refuse_unsupported(body["n"], "above 1 on this route");
  return job;
}

int read_max_tokens(const Field& field, int fallback) {
  const int64_t tokens = field.integer(-1, Int64::max(), fallback);
  // -1 is what llama-server's clients send for "any number".
  return tokens == -1 ? kNoTokenLimit : static_cast<int>(std::min<int64_t>(tokens, kNoTokenLimit));
}

int read_max_tokens(const Field& field, const ServedModel& model, int routes_own) {
  return read_max_tokens(field, model.defaults.max_tokens.value_or(routes_own));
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

std::vector<Token> encode_prompt(const std::string& text, EncodeOptions options,
                                 const ServedModel& model) {
  options.give_up_above = worth_counting(model.context());
  try {
    return model.tokenizer.encode(text, options);
  } catch (const TextTooLong&) {
    throw prompt_too_long("prompt", model.context());
  }
}

void refuse_too_many_tokens(const Field& field) {
  field.refuse(fmt::format("may hold at most {} tokens", kMaxTokenized));
}

}  // namespace tessera
