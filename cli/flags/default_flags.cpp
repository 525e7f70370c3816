#include "cli/flags/default_flags.h"

#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "cli/flags/flags.h"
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

void add_template_flags(CLI::App& command, RequestDefaults& usual) {
  static const std::map<std::string, std::optional<bool>> modes = {
      {"on", true}, {"off", false}, {"auto", std::nullopt}};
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
  add_template_flags(command, flags.others);
  options.group(group);
}

}  // namespace tessera::cli
