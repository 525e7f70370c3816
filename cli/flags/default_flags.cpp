#include "cli/flags/default_flags.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "cli/flags/flags.h"
#include "cli/model.h"
#include "kernels/sampling/ops.h"
#include "server/api/json.h"
#include "server/api_error.h"

namespace tessera::cli {
namespace {

CLI::Validator count_or_minus_one() { return between(-1, std::numeric_limits<int>::max()); }

void add_sampling_flags(CLI::App& command, DefaultFlags& flags) {
  add(command, "--temp", flags.temperature, "N", "0 is greedy. Default: the model's, or 0.8")
      ->check(within(kTemperatures));
  add(command, "--top-k", flags.top_k, "N", "0 is off. Default: the model's, or 40")
      ->check(count_or_minus_one());
  add(command, "--top-p", flags.top_p, "N", "1 is off. Default: the model's, or 0.95")
      ->check(within(kProbabilities));
  add(command, "--min-p", flags.min_p, "N", "0 is off. Default: the model's, or 0.05")
      ->check(within(kProbabilities));
  add(command, "--repeat-penalty", flags.repeat_penalty, "N", "Default: the model's, or 1")
      ->check(within(kRepeatPenalties));
  add(command, "--repeat-last-n", flags.repeat_last_n, "N",
      "Tokens that the repeat penalty covers; -1 is all. Default: the model's, or 64")
      ->check(count_or_minus_one());
  add(command, "--presence-penalty", flags.presence_penalty, "N", "Default: the model's, or 0")
      ->check(within(kAddedPenalties));
  add(command, "--frequency-penalty", flags.frequency_penalty, "N", "Default: the model's, or 0")
      ->check(within(kAddedPenalties));
  add(command, "-s,--seed", flags.others.seed, "N", "Default: -1, which is random");
  add(command, "-n,--n-predict", flags.others.max_tokens, "N",
      "Most tokens in a reply; -1 is no limit")
      ->check(count_or_minus_one());
}

void add_filter_flags(CLI::App& command, DefaultFlags& flags) {
  add(command, "--top-n-sigma", flags.others.top_n_sigma, "N", "Default: -1, which is off")
      ->check(within(kSigmas));
  add(command, "--typical-p", flags.others.typical_p, "N", "Default: 1, which is off")
      ->check(within(kProbabilities));
  add(command, "--xtc-probability", flags.xtc_probability, "N", "Default: the model's, or 0")
      ->check(within(kProbabilities));
  add(command, "--xtc-threshold", flags.xtc_threshold, "N", "Default: the model's, or 0.1")
      ->check(within(kProbabilities));
}

// A shell passes '\n' as two characters.
std::string as_breaker(const std::string& given) {
  return CLI::detail::find_and_replace(CLI::detail::find_and_replace(given, "\\n", "\n"), "\\t",
                                       "\t");
}

void add_dry_flags(CLI::App& command, RequestDefaults& usual) {
  add(command, "--dry-multiplier", usual.dry_multiplier, "N", "Default: 0, which is off")
      ->check(within(kDryFactors));
  add(command, "--dry-base", usual.dry_base, "N", "Default: 1.75")
      ->check(within({1, kDryFactors.most}));
  add(command, "--dry-allowed-length", usual.dry_allowed_length, "N", "Default: 2")
      ->check(between(0, kMaxDryMatch));
  add(command, "--dry-penalty-last-n", usual.dry_penalty_last_n, "N",
      "Tokens that DRY searches; -1 is 65536. Default: 64")
      ->check(count_or_minus_one());
  const auto read_breakers = [&usual](const std::vector<std::string>& values) {
    std::vector<std::string>& breakers = usual.dry_sequence_breakers = {};
    for (const std::string& value : values)
      value == "none" ? breakers.clear() : breakers.push_back(as_breaker(value));
  };
  with_variable(command.add_option_function<std::vector<std::string>>(
                    "--dry-sequence-breaker", read_breakers,
                    R"(Ends a repetition; or none. Default: \n, :, " and *)"))
      ->type_name("TEXT")
      ->allow_extra_args(false);
}

// A flag without a value, which sets a field.
void add_switch(CLI::App& command, const char* name, RequestDefaults& usual, const char* field,
                bool value, const char* help) {
  with_variable(command.add_flag_callback(
      name, [&usual, field, value] { usual.fields[field] = dump(value); }, help));
}

// A flag that may be repeated. `read` gives an item of the field's array.
void add_list(CLI::App& command, const char* names, const char* type, RequestDefaults& usual,
              const char* field, Json (*read)(const std::string&), const char* help) {
  const auto read_all = [&usual, field, read](const std::vector<std::string>& values) {
    Json items = Json::array();
    for (const std::string& value : values) items.push_back(read(value));
    usual.fields[field] = dump(items);
  };
  with_variable(command.add_option_function<std::vector<std::string>>(names, read_all, help))
      ->type_name(type)
      ->allow_extra_args(false);
}

Json as_text(const std::string& value) { return value; }

// 15043+1 or 15043-inf.
Json as_bias(const std::string& value) {
  const size_t sign = value.find_first_of("+-");
  int token = 0;
  double bias = 0;
  if (sign == std::string::npos || !CLI::detail::lexical_cast(value.substr(0, sign), token) ||
      !CLI::detail::lexical_cast(value.substr(sign), bias) || std::isnan(bias))
    throw CLI::ValidationError("--logit-bias", "it takes a token and a bias, such as 15043+1");
  return Json::array({token, std::clamp(bias, -100.0, 100.0)});
}

void add_format_flags(CLI::App& command, RequestDefaults& usual) {
  const auto add_pair = [&](const char* field, const char* as_text, const char* as_file,
                            const char* help) {
    add_parsed(command, as_text, "TEXT", help,
               [&usual, field](const std::string& text) { usual.fields[field] = dump(text); });
    add_parsed(command, as_file, "PATH", "The same, from a file",
               [&usual, field](const std::string& path) {
                 usual.fields[field] = dump(read_utf8(expand_tilde(path)));
               });
  };
  add_pair("grammar", "--grammar", "--grammar-file", "A GBNF grammar for every reply");
  add_pair("json_schema", "-j,--json-schema", "--json-schema-file",
           "A JSON schema for every reply");
}

void add_field_flags(CLI::App& command, RequestDefaults& usual) {
  add_format_flags(command, usual);
  add_list(command, "-l,--logit-bias", "ID+BIAS", usual, "logit_bias", as_bias,
           "Added to a token's logit");
  add_list(command, "-r,--reverse-prompt", "TEXT", usual, "stop", as_text, "A stop string");
  add_switch(command, "--ignore-eos", usual, "ignore_eos", true, "Go on past the end tokens");
  add_switch(command, "--special", usual, "skip_special_tokens", false, "Show control tokens");
  add_switch(command, "--no-cache-prompt", usual, "cache_prompt", false,
             "Compute every prompt in full");
  add_switch(command, "--no-prefill-assistant", usual, "continue_final_message", false,
             "Do not continue a last message from the assistant");
  add_parsed(
      command, "--reasoning-format", "FORMAT",
      "none leaves the reasoning in the content, between its tags",
      [&usual](const std::string& format) { usual.fields["reasoning_format"] = dump(format); })
      ->check(CLI::IsMember({"auto", "deepseek", "none"}));
}

void add_template_flags(CLI::App& command, RequestDefaults& usual) {
  // As in llama-server, auto has a model think if it can.
  static const std::map<std::string, bool> modes = {{"on", true}, {"off", false}, {"auto", true}};
  add_parsed(command, "--reasoning", "MODE",
             "Whether the model thinks. Default: as its template says",
             [&usual](const std::string& mode) { usual.thinking = modes.at(mode); })
      ->check(CLI::IsMember(modes));
  add(command, "--reasoning-budget", usual.reasoning_budget, "N",
      "Most tokens of reasoning. Default: -1, which is no limit")
      ->check(count_or_minus_one());
  add(command, "--reasoning-budget-message", usual.reasoning_budget_message, "TEXT",
      "Last words of reasoning that has used up its budget");
  add(command, "--chat-template-kwargs", usual.template_variables, "JSON",
      "Variables for the chat template")
      ->check([](const std::string& text) {
        try {
          parse_object(text);
          return "";
        } catch (const ApiError&) {
          return R"(it takes a JSON object in the shell's quotes, as in '{"enable_thinking": false}')";
        }
      });
}

}  // namespace

void add_default_flags(CLI::App& command, DefaultFlags& flags) {
  CLI::OptionDefaults& options = *command.option_defaults();
  const std::string group = options.get_group();
  options.group("FOR REQUESTS THAT DO NOT SAY");
  add_sampling_flags(command, flags);
  add_filter_flags(command, flags);
  add_dry_flags(command, flags.others);
  add_template_flags(command, flags.others);
  add_field_flags(command, flags.others);
  options.group(group);
}

}  // namespace tessera::cli
