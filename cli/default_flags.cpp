#include "cli/default_flags.h"

#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "cli/flags.h"
#include "server/api_error.h"
#include "server/json.h"

namespace tessera::cli {
namespace {

void add_sampling_flags(CLI::App& command, RequestDefaults& usual) {
  add(command, "--temp", usual.temperature, "N", "0 is greedy. Default: 1")
      ->check(within(kTemperatures));
  add(command, "--top-k", usual.top_k, "N", "Default: 0, which is off")
      ->check(between(-1, std::numeric_limits<int>::max()));
  add(command, "--top-p", usual.top_p, "N", "Default: 1")->check(within(kProbabilities));
  add(command, "--min-p", usual.min_p, "N", "Default: 0")->check(within(kProbabilities));
  add(command, "--repeat-penalty", usual.repeat_penalty, "N", "Default: 1")
      ->check(within(kRepeatPenalties));
  add(command, "--presence-penalty", usual.presence_penalty, "N", "Default: 0")
      ->check(within(kAddedPenalties));
  add(command, "--frequency-penalty", usual.frequency_penalty, "N", "Default: 0")
      ->check(within(kAddedPenalties));
  add(command, "-s,--seed", usual.seed, "N", "Default: -1, which is random");
  add(command, "-n,--n-predict", usual.max_tokens, "N", "Most tokens in a reply; -1 is no limit")
      ->check(between(-1, std::numeric_limits<int>::max()));
}

void add_template_flags(CLI::App& command, RequestDefaults& usual) {
  static const std::map<std::string, std::optional<bool>> modes = {
      {"on", true}, {"off", false}, {"auto", std::nullopt}};
  add_parsed(command, "--reasoning", "MODE",
             "Whether the model thinks. Default: as its template says",
             [&usual](const std::string& mode) { usual.thinking = modes.at(mode); })
      ->check(CLI::IsMember(modes));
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

void add_default_flags(CLI::App& command, RequestDefaults& usual) {
  CLI::OptionDefaults& options = *command.option_defaults();
  const std::string group = options.get_group();
  options.group("FOR REQUESTS THAT DO NOT SAY");
  add_sampling_flags(command, usual);
  add_template_flags(command, usual);
  options.group(group);
}

}  // namespace tessera::cli
