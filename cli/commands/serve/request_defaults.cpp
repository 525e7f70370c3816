#include "cli/commands/serve/request_defaults.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <limits>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "server/api/common_fields.h"
#include "server/limits.h"

namespace tessera::cli {
namespace {

using nlohmann::json;

constexpr Range kCounts{-1, std::numeric_limits<int>::max()};

// The settings that the model's makers advise, under the names of a request's fields.
json advised_settings(const ModelFiles& files) {
  json advice = files.side_json("generation_config.json");
  if (!advice.is_object()) advice = json::object();
  if (advice.value("do_sample", json()) == false) advice["temperature"] = 0;

  constexpr std::pair<const char*, const char*> kGgufKeys[] = {
      {"temp", "temperature"},
      {"top_k", "top_k"},
      {"top_p", "top_p"},
      {"min_p", "min_p"},
      {"penalty_repeat", "repeat_penalty"},
      {"penalty_last_n", "repeat_last_n"},
      {"mirostat", "mirostat"},
      {"xtc_probability", "xtc_probability"},
      {"xtc_threshold", "xtc_threshold"}};
  for (const auto& [key, field] : kGgufKeys)
    if (const auto found = files.metadata().find(fmt::format("general.sampling.{}", key));
        found != files.metadata().end())
      advice[field] = *found;
  return advice;
}

class Settler {
 public:
  explicit Settler(json advice) : advice_(std::move(advice)) {}

  template <class Number>
  void settle(const char* name, Number& value, std::optional<Number> flag, Range range) {
    const std::optional<double> advised = flag ? std::nullopt : advice(name, range);
    value = flag.value_or(static_cast<Number>(advised.value_or(value)));
    settled_.push_back(fmt::format("{} {}{}", name, value,
                                   flag      ? " (flag)"
                                   : advised ? " (model)"
                                             : ""));
  }

  // For a sampler that is seldom on, and is logged only if something sets it.
  void settle_rare(const char* name, double& value, std::optional<double> flag, Range range) {
    if (flag || advice_.contains(name)) settle(name, value, flag, range);
  }

  void log() const {
    if (const json setting = advice_.value("mirostat", json()); setting.is_number() && setting != 0)
      spdlog::warn("the model advises mirostat, which tessera lacks");
    spdlog::info("sampling defaults: {}", fmt::join(settled_, ", "));
  }

 private:
  std::optional<double> advice(const char* name, Range range) const {
    const json setting = advice_.value(name, json());
    if (setting.is_null()) return std::nullopt;
    if (setting.is_number() && range.least <= setting && setting <= range.most)
      // GGUF holds a float, and 0.6 should not be reported as 0.6000000238.
      return setting.is_number_float() ? std::stod(fmt::format("{:.6}", setting.get<double>()))
                                       : setting.get<double>();
    spdlog::warn("the model's {} is passed over: it is not a number from {} to {}", name,
                 range.least, range.most);
    return std::nullopt;
  }

  json advice_;
  std::vector<std::string> settled_;
};

}  // namespace

RequestDefaults settle_defaults(const DefaultFlags& flags, const ModelFiles& files) {
  RequestDefaults usual = flags.others;
  Settler settler(advised_settings(files));
  settler.settle("temperature", usual.temperature, flags.temperature, kTemperatures);
  settler.settle("top_k", usual.top_k, flags.top_k, kCounts);
  settler.settle("top_p", usual.top_p, flags.top_p, kProbabilities);
  settler.settle("min_p", usual.min_p, flags.min_p, kProbabilities);
  settler.settle("repeat_penalty", usual.repeat_penalty, flags.repeat_penalty, kRepeatPenalties);
  settler.settle("repeat_last_n", usual.repeat_last_n, flags.repeat_last_n, kCounts);
  if (!flags.repeat_penalty && usual.repeat_penalty == 1)
    settler.settle("repetition_penalty", usual.repetition_penalty, {}, kRepeatPenalties);
  settler.settle("presence_penalty", usual.presence_penalty, flags.presence_penalty,
                 kAddedPenalties);
  settler.settle("frequency_penalty", usual.frequency_penalty, flags.frequency_penalty,
                 kAddedPenalties);
  settler.settle_rare("xtc_probability", usual.xtc_probability, flags.xtc_probability,
                      kProbabilities);
  settler.settle_rare("xtc_threshold", usual.xtc_threshold, flags.xtc_threshold, kProbabilities);
  settler.log();
  return usual;
}

void check_default_fields(const ServedModel& model) {
  Json body = {{"prompt", Json::array({0})}};
  add_default_fields(body, model);
  try {
    read_completion(Field::of(body), model);
  } catch (const ApiError& error) {
    throw std::runtime_error(fmt::format("the default that a flag gives to {}", error.what()));
  }
}

}  // namespace tessera::cli
