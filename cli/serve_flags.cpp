#include "cli/serve_flags.h"

#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "cli/flags.h"
#include "cli/model_flags.h"
#include "server/api_error.h"
#include "server/json.h"

namespace tessera::cli {
namespace {

constexpr int kMostSeconds = 1'000'000;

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

void add_default_flags(CLI::App& command, RequestDefaults& usual) {
  CLI::OptionDefaults& options = *command.option_defaults();
  const std::string group = options.get_group();
  options.group("FOR REQUESTS THAT DO NOT SAY");
  add_sampling_flags(command, usual);
  add_template_flags(command, usual);
  options.group(group);
}

// So that a command line for llama-server runs as it is.
void add_idle_flags(CLI::App& command) {
  for (const char* const name : {"--jinja", "--kv-unified", "--metrics", "--cont-batching",
                                 "--no-context-shift", "--no-mmproj"})
    with_variable(command.add_flag(name, "Always so"));
  add_parsed(command, "--reasoning-format", "FORMAT", "Always in reasoning_content",
             [](const std::string&) {})
      ->check(CLI::IsMember({"auto", "deepseek"}));
  for (const char* const name : {"--no-mmap", "--mlock", "--no-warmup"})
    with_variable(command.add_flag(name, "No effect"));
  with_variable(command.add_option("-b,--batch-size", "No effect: see -ub"))
      ->type_name("N")
      ->take_last()
      ->check(between(1, kMostTokens));
}

}  // namespace

void add_serve(CLI::App& app, ServeOptions& options) {
  CLI::App& command = add_command(app, "serve", "Serve a model over OpenAI's and Anthropic's APIs",
                                  options.model, [&options] { serve(options); });
  add(command, "--host", options.host, "HOST", "Address to listen on. Default: 127.0.0.1");
  add(command, "--port", options.port, "N", "Port to listen on; 0 takes a free one. Default: 8080")
      ->check(between(0, 65535));
  add(command, "--api-key", options.api_keys, "KEY,...", "Keys, of which a request must bear one");
  add(command, "--api-key-file", options.api_key_file, "PATH",
      "A file with such a key on each line")
      ->check([](const std::string& path) { return path.empty() ? "it needs a path" : ""; });
  add(command, "--cors-origins", options.cors_origins, "ORIGIN,...",
      "Web pages that may call the API: http://HOST:PORT, localhost or *. Default: none")
      ->transform([](const std::string& origin) { return CLI::detail::trim_copy(origin); });
  add(command, "--chat-template-file", options.chat_template_file, "PATH",
      "A Jinja template to use in place of the model's");
  add(command, "-a,--alias", options.alias, "NAME", "The model's name in the API");
  add(command, "--timeout", options.timeout_seconds, "SECONDS",
      "How long a client may stall. Default: 30 while it sends, 60 while it receives")
      ->check(between(1, kMostSeconds));
  add(command, "--drain-timeout", options.drain_seconds, "SECONDS",
      "How long requests may go on after SIGTERM. Default: 300")
      ->check(between(0, kMostSeconds));
  with_variable(command.add_flag("--no-webui", options.no_page, "Do not serve the page at /"));
  with_variable(
      command.add_flag("--public-metrics", options.public_metrics, "/metrics needs no key"));
  add_pool_flags(command, options.runner);
  add_step_flag(command, options.runner);
  add_device_flags(command, options.runner);
  add_quantize_flag(command, options.runner);
  add_rope_flags(command, options.runner.rope);
  add_default_flags(command, options.defaults);
  add_idle_flags(command);
}

}  // namespace tessera::cli
