#include "cli/flags/serve_flags.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <map>
#include <string>

#include "cli/flags/default_flags.h"
#include "cli/flags/flags.h"
#include "cli/flags/model_flags.h"
#include "cli/flags/speculation_flags.h"

namespace tessera::cli {
namespace {

constexpr int kMaxSeconds = 1'000'000;
constexpr int kMaxMib = 1 << 30;

std::string trimmed(const std::string& item) { return CLI::detail::trim_copy(item); }

std::string names_a_file(const std::string& path) { return path.empty() ? "it needs a path" : ""; }

// As in vLLM, k is 1,000 and K is 1,024.
int read_length(std::string text) {
  if (text == "auto" || text == "-1") return 0;
  const double unit = text.ends_with('k') ? 1000 : text.ends_with('K') ? 1024 : 1;
  if (unit > 1) text.pop_back();
  return static_cast<int>(unit * numbers(text, {1, kMaxTokens / unit}, "--max-model-len",
                                         "tokens, such as 32768 or 32K, or auto")
                                     .at(0));
}

// People write llm, /llm and /llm/ alike.
std::string as_prefix(const std::string& given) {
  std::string prefix;
  for (const std::string& part : CLI::detail::split(given, '/'))
    if (!part.empty()) prefix += '/' + part;
  if (std::ranges::any_of(prefix,
                          [](char c) { return c <= ' ' || c == '?' || c == '#' || c == ':'; }))
    throw CLI::ValidationError("it takes a path such as /llm");
  return prefix;
}

void add_log_flags(CLI::App& command, LogOptions& log) {
  add(command, "--verbosity", log.verbosity, "N", "1: errors, 2: warnings, 3: the default, 4: all")
      ->check(between(0, std::numeric_limits<int>::max()));
  with_variable(command.add_flag_callback(
      "-v,--verbose", [&log] { log.verbosity = 4; }, "Also log the routes that are polled"));
  with_variable(
      command.add_flag_callback("--log-disable", [&log] { log.verbosity = 0; }, "Log nothing"));
  add(command, "--log-file", log.file, "PATH", "Also append the log to this file");
}

void add_cache_flags(CLI::App& command, CacheFlags& cache) {
  add(command, "--cache-ram", cache.ram_mib, "MIB",
      "RAM for prompts that the KV cache evicts; 0: none, -1: what is free. Default: up to 8192")
      ->check(between(CacheFlags::kNoLimit, kMaxMib));
  add(command, "--cache-dir", cache.folder, "PATH",
      "A folder that keeps prompts across restarts. Default: none")
      ->check(names_a_file);
  add(command, "--cache-disk", cache.disk_mib, "MIB", "The size of that folder. Default: 32768")
      ->check(between(1, kMaxMib));
}

void add_several_models_flags(CLI::App& command, ServeOptions& options) {
  SeveralModels& several = options.several;
  add(command, "--models-dir", several.folder, "PATH", "Serve every model in this folder")
      ->check(names_a_file);
  add(command, "--models-preset", several.presets, "PATH",
      "An INI file with a section of flags for each model")
      ->check(names_a_file);
  add(command, "--models-max", several.max_loaded, "N",
      "Most of them that are loaded at once; 0: as many as fit. Default: 4")
      ->check(between(0, std::numeric_limits<int>::max()));
  with_variable(command.add_flag("--no-models-autoload", several.no_autoload,
                                 "Only POST /models/load loads one"));
  add(command, "--sleep-idle-seconds", options.sleep_idle_seconds, "SECONDS",
      "A model that is idle for so long frees its VRAM. Default: -1, which is never")
      ->check(between(-1, kMaxSeconds))
      ->check(
          [](const std::string& text) { return text == "0" ? "it takes -1, or at least 1" : ""; });
}

// Command lines for a reranker often have --embedding too.
void add_pooler_flags(CLI::App& command, PoolerFlags& pooler) {
  static const std::map<std::string, Pooling> poolings = {
      {"mean", Pooling::kMean}, {"cls", Pooling::kFirst}, {"last", Pooling::kLast}};
  with_variable(command.add_flag_callback(
      "--embedding", [&pooler] { pooler.task = pooler.task.value_or(Task::kEmbed); },
      "Serve embeddings, even if the model's files do not say so"));
  with_variable(command.add_flag_callback(
      "--reranking", [&pooler] { pooler.task = Task::kRank; }, "The same for reranking"));
  add_parsed(command, "--pooling", "TYPE", "mean, cls, last or rank. Default: the model's",
             [&pooler](const std::string& type) {
               if (type == "rank")
                 pooler.task = Task::kRank;
               else
                 pooler.pooling = poolings.at(type);
             })
      ->check([](const std::string& type) {
        if (type == "none") return "an input gives one embedding: use mean, cls or last";
        return type == "rank" || poolings.contains(type) ? "" : "it takes mean, cls, last or rank";
      });
}

}  // namespace

void add_vision_flags(CLI::App& command, ProjectorFlags& projector, VisionOptions& vision) {
  add(command, "--mmproj", projector.path, "PATH",
      "The vision encoder's GGUF file. Default: the repository's or the folder's own");
  with_variable(command.add_flag("--no-mmproj", projector.off, "Serve text alone"));
  with_variable(
      command.add_flag("--no-mmproj-offload", vision.on_cpu, "Run the vision encoder on the CPU"));
  const auto add_limit = [&](const char* name, int& tokens, const char* help) {
    add(command, name, tokens, "N", help)
        ->transform([](const std::string& value) { return value == "-1" ? "0" : value; })
        ->check(between(0, kMaxTokens));
  };
  add_limit("--image-min-tokens", vision.tokens.min, "Fewest for an image. Default: the model's");
  add_limit("--image-max-tokens", vision.tokens.max,
            "Most for an image. Default: the model's, up to 2048 for Qwen");
}

CLI::App& add_serve(CLI::App& app, ServeOptions& options) {
  CLI::App& command = add_command(app, "serve", "Serve a model over OpenAI's and Anthropic's APIs",
                                  options.model, {});
  command.callback([&command] { refuse_bad_variables(command); });
  command.footer("The other flags of llama-server, and vLLM's usual ones, are understood too.");
  add(command, "--host", options.host, "HOST", "Address to listen on. Default: 127.0.0.1");
  add(command, "--port", options.port, "N", "Port to listen on; 0 takes a free one. Default: 8080")
      ->check(between(0, 65535));
  add(command, "--api-key", options.api_keys, "KEY,...", "Keys, of which a request must bear one")
      ->delimiter('\0');  // A key in quotes may have a comma.
  add(command, "--api-key-file", options.api_key_file, "PATH",
      "A file with such a key on each line")
      ->check(names_a_file);
  add(command, "--cors-origins", options.cors_origins, "ORIGIN,...",
      "Web pages that may call the API: http://HOST:PORT, localhost or *. Default: none")
      ->transform(trimmed);
  add(command, "--allowed-hosts", options.allowed_hosts, "NAME,...",
      "Public names, such as a proxy's, under which a server without a key answers")
      ->transform(trimmed);
  add(command, "--chat-template-file", options.chat_template_file, "PATH",
      "A Jinja template to use in place of the model's");
  add(command, "--chat-template", options.chat_template, "JINJA",
      "The same as text, or chatml, llama3 or command-r");
  add(command, "-a,--alias", options.aliases, "NAME,...", "The model's names in the API")
      ->transform(trimmed);
  add(command, "--tags", options.tags, "TAG,...", "Shown with it in /v1/models")
      ->transform(trimmed);
  add_parsed(command, "--max-model-len", "N", "Most tokens in one request, with its reply",
             [&options](const std::string& text) { options.max_context = read_length(text); })
      ->check([](const std::string& text) { return text.empty() ? "it needs a number" : ""; });
  add(command, "--api-prefix", options.api_prefix, "PREFIX", "A path before every route")
      ->transform(as_prefix);
  add(command, "--ssl-cert-file", options.certificate_file, "PATH",
      "A certificate in PEM, for HTTPS")
      ->check(names_a_file);
  add(command, "--ssl-key-file", options.private_key_file, "PATH", "Its private key")
      ->check(names_a_file);
  add(command, "--timeout", options.timeout_seconds, "SECONDS",
      "How long a client may stall. Default: 30 while it sends, 60 while it receives")
      ->check(between(1, kMaxSeconds));
  add(command, "--drain-timeout", options.drain_seconds, "SECONDS",
      "How long requests may go on after SIGTERM. Default: 300")
      ->check(between(0, kMaxSeconds));
  with_variable(command.add_flag("--no-slots", options.no_slots, "Do not serve /slots"));
  with_variable(command.add_flag("--no-webui", options.no_page, "Do not serve the page at /"));
  with_variable(
      command.add_flag("--public-metrics", options.public_metrics, "/metrics needs no key"));
  with_variable(
      command.add_flag("--mlock", options.lock_memory, "Keep the model in RAM, never in swap"));
  with_variable(command.add_flag_callback(
      "--no-warmup", [&options] { options.runner.warm_up = false; },
      "Leave loading the GPU's kernels to the first request"));
  add_several_models_flags(command, options);
  add_vision_flags(command, options.projector, options.runner.vision);
  add_pooler_flags(command, options.runner.pooler);
  add_pool_flags(command, options.runner);
  add_cache_flags(command, options.cache);
  add_step_flag(command, options.runner);
  add_device_flags(command, options.runner);
  add_quantize_flag(command, options.runner);
  add_rope_flags(command, options.runner.rope);
  add_speculation_flags(command, options.speculation);
  add_default_flags(command, options.defaults);
  add_log_flags(command, options.log);
  return command;
}

OwnFlags serve_flags() {
  CLI::App app;
  ServeOptions options;
  OwnFlags flags;
  for (const CLI::Option* option : add_serve(app, options).get_options()) {
    const OwnFlag flag{"--" + option->get_lnames().front(),
                       option->get_items_expected_max() == 0 ? Takes::kNothing
                       : option->get_expected_min() == 0     ? Takes::kSwitchValue
                                                             : Takes::kValue,
                       option->get_envname()};
    for (const std::string& name : option->get_lnames()) flags["--" + name] = flag;
    for (const std::string& name : option->get_snames()) flags["-" + name] = flag;
  }
  return flags;
}

namespace {

ServeOptions parse(std::span<const Setting> settings) {
  std::vector<std::string> words{"serve"};
  for (const Setting& setting : settings)
    words.insert(words.end(), setting.words.begin(), setting.words.end());
  std::ranges::reverse(words);
  CLI::App app;
  ServeOptions options;
  add_serve(app, options);
  app.parse(words);
  return options;
}

// CLI11 stops at the first bad value, so each is tried by itself.
void find_bad_values(Translation& line) {
  const auto fault_of = [](std::span<const Setting> settings) -> std::string {
    try {
      parse(settings);
      return {};
    } catch (const CLI::Error& error) {
      return error.what();
    }
  };
  const std::string of_variables = fault_of({});
  if (!of_variables.empty()) line.faults.push_back(of_variables);
  for (const Setting& setting : line.settings)
    if (const std::string fault = fault_of({&setting, 1}); !fault.empty() && fault != of_variables)
      line.faults.push_back(setting.origin.empty() ? fault : setting.origin + ": " + fault);
}

ServeOptions read_options(Translation line, bool one_of_several) {
  line.read_variables();
  ServeOptions options;
  try {
    options = parse(line.settings);
    std::erase(options.aliases, "");
    if (options.certificate_file.empty() != options.private_key_file.empty())
      line.faults.emplace_back("HTTPS needs both --ssl-cert-file and --ssl-key-file");
    if (const auto [least, most] = options.runner.vision.tokens; most > 0 && least > most)
      line.faults.emplace_back("--image-min-tokens is above --image-max-tokens");
    if (one_of_several || !options.several.any()) {
      if (line.faults.empty()) settle_model(options.model);
    } else if (!options.model.path.empty() || !options.model.hub.name.empty()) {
      line.faults.emplace_back(
          "-m and -hf serve one model: to serve several, put it in --models-dir or "
          "--models-preset");
    }
  } catch (const CLI::Error& error) {
    find_bad_values(line);
    if (line.faults.empty()) line.faults.emplace_back(error.what());
  }
  if (!line.faults.empty()) throw FlagFaults{std::move(line.faults)};
  for (const auto& [reason, flags] : line.ignored)
    options.ignored += fmt::format("{}{} ({})", options.ignored.empty() ? "" : "; ",
                                   fmt::join(flags, ", "), reason);
  return options;
}

}  // namespace

ServeOptions read_serve_options(Translation line) { return read_options(std::move(line), false); }
ServeOptions read_model_options(Translation line) { return read_options(std::move(line), true); }

}  // namespace tessera::cli
