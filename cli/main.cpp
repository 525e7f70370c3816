// The command line. Flags are spelled as in llama.cpp wherever they mean the same.
#include <fmt/format.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cctype>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/arguments.h"
#include "cli/commands.h"
#include "models/plan.h"
#include "models/sizing.h"
#include "server/api_error.h"
#include "server/json.h"
#include "server/limits.h"
#include "weights/file.h"

namespace tessera::cli {
namespace {

constexpr int kUsageError = 2;
constexpr int kMostTokens = 1 << 24;
constexpr int kMostSeconds = 1'000'000;

class HelpFormatter final : public CLI::Formatter {
 public:
  std::string make_option_name(const CLI::Option* option, bool positional) const override {
    const std::string names = Formatter::make_option_name(option, positional);
    const std::string_view brief = brief_spelling(names);
    return brief.empty() ? names : fmt::format("{},{}", brief, names);
  }
};

// --ctx-size can also be given as TESSERA_CTX_SIZE.
CLI::Option* with_variable(CLI::Option* option) {
  std::string name = "TESSERA_" + option->get_lnames().front();
  for (char& c : name) c = c == '-' ? '_' : static_cast<char>(std::toupper(c));
  return option->envname(name);
}

// After a variable that expands to nothing, CLI11 would take the next flag for the value.
CLI::Validator not_a_flag_of(const CLI::App& command) {
  return {[&command](const std::string& value) {
            const std::string name = value.substr(0, value.find('='));
            const bool flag = name.starts_with('-') && command.get_option_no_throw(name) != nullptr;
            return flag ? "it needs a value before " + name : "";
          },
          ""};
}

template <class Value>
CLI::Option* add(CLI::App& command, const char* names, Value& value, const char* type,
                 const char* help) {
  CLI::Option* const option = with_variable(command.add_option(names, value, help));
  option->type_name(type)->check(not_a_flag_of(command));
  if (std::string_view(type) == "PATH") option->transform(expand_tilde);
  if constexpr (CLI::detail::is_mutable_container<Value>::value)
    return option->delimiter(',')->allow_extra_args(false);
  return option->take_last();
}

CLI::Validator between(int least, int most) { return CLI::Range(least, most).description(""); }

// CLI::Range would let NaN pass.
CLI::Validator within(Range range) {
  return {[range](const std::string& text) {
            double value = 0;
            const bool fits = CLI::detail::lexical_cast(text, value) && range.least <= value &&
                              value <= range.most;
            return fits ? ""
                        : fmt::format("it takes a number from {} to {}, not '{}'", range.least,
                                      range.most, text);
          },
          ""};
}

// CLI11 passes over a variable whose value fails its check.
void refuse_bad_variables(CLI::App& command) {
  for (CLI::Option* option : command.get_options()) {
    const char* const value = std::getenv(option->get_envname().c_str());
    if (option->count() > 0 || value == nullptr || *value == '\0') continue;
    try {
      option->add_result(std::string(value))->run_callback();
    } catch (const CLI::Error& error) {
      throw CLI::ValidationError(option->get_envname(), error.what());
    }
  }
}

// Either flag wins over the other's variable.
void settle_model(ModelSource& model) {
  if (model.path.empty() != model.hub_name.empty()) return;
  const auto holds = [](const char* variable, const std::string& value) {
    const char* const given = std::getenv(variable);
    return given != nullptr && expand_tilde(given) == value;
  };
  const bool path_by_variable = holds("TESSERA_MODEL", model.path);
  if (model.path.empty() || path_by_variable == holds("TESSERA_HF_REPO", model.hub_name))
    throw CLI::ValidationError(
        "name one model, with either -m PATH or -hf REPO, or else TESSERA_MODEL or "
        "TESSERA_HF_REPO");
  (path_by_variable ? model.path : model.hub_name).clear();
}

template <class Options>
CLI::App& add_command(CLI::App& app, const char* name, const char* help, Options& options,
                      const std::function<void()>& run) {
  CLI::App& command = *app.add_subcommand(name, help);
  ModelSource& model = options.model;
  add(command, "-m,--model", model.path, "PATH", "A GGUF file or a safetensors folder");
  add(command, "--hf-repo", model.hub_name, "REPO[:QUANT]", "A model on the Hugging Face hub");
  command.callback([&command, &model, run] {
    refuse_bad_variables(command);
    settle_model(model);
    run();
  });
  return command;
}

template <class Type>
void add_type_flag(CLI::App& command, const char* name, Type& type,
                   const std::vector<TensorType>& choices, const char* help) {
  std::vector<std::string> names;
  names.reserve(choices.size());
  for (const TensorType choice : choices)
    names.push_back(CLI::detail::to_lower(std::string(traits_of(choice).name)));
  const auto choose = [&type, choices, names](const std::string& value) {
    type = choices[std::ranges::find(names, value) - names.begin()];
  };
  with_variable(command.add_option_function<std::string>(name, choose, help))
      ->type_name("TYPE")
      ->take_last()
      ->transform(CLI::IsMember(names, CLI::ignore_case));
}

void add_quantize_flag(CLI::App& command, RunnerOptions& runner) {
  add_type_flag(command, "--quantize", runner.quantise, {TensorType::Q8_0, TensorType::Q4_0},
                "Quantise a model of floats as it loads");
}

// llama.cpp's users write 99 or more for every layer, and -1 leaves the choice open.
std::optional<int> gpu_layers(const std::string& value) {
  constexpr int kAll = std::numeric_limits<int>::max();
  if (value == "all") return kAll;
  if (value == "auto" || value == "-1") return std::nullopt;
  int layers = 0;
  if (!CLI::detail::lexical_cast(value, layers))
    throw CLI::ValidationError("--n-gpu-layers", "it takes a number, all or auto");
  return layers < 0 || layers >= 99 ? kAll : layers;
}

std::vector<double> shares(std::string list) {
  std::ranges::replace(list, '/', ',');
  std::vector<double> values;
  for (const std::string& item : CLI::detail::split(list, ',')) {
    double& share = values.emplace_back();
    if (!CLI::detail::lexical_cast(CLI::detail::trim_copy(item), share) || !(share >= 0) ||
        share > 1e12)
      throw CLI::ValidationError("--tensor-split", "it takes shares such as 3,1");
  }
  return values;
}

CLI::Option* add_parsed(CLI::App& command, const char* name, const char* type, const char* help,
                        const std::function<void(const std::string&)>& parse) {
  return with_variable(command.add_option_function<std::string>(name, parse, help))
      ->type_name(type)
      ->take_last();
}

void add_placement_flags(CLI::App& command, RunnerOptions& runner) {
  static const std::map<std::string, SplitMode> modes = {
      {"none", SplitMode::kNone}, {"layer", SplitMode::kLayer}, {"expert", SplitMode::kExpert}};
  add_parsed(command, "--split-mode", "MODE", "How two devices share the model",
             [&runner](const std::string& mode) { runner.split = modes.at(mode); })
      ->check(CLI::IsMember(modes));
  add_parsed(command, "--tensor-split", "N,N", "Their shares. Default: by speed and free memory",
             [&runner](const std::string& list) { runner.shares = shares(list); });
  add_parsed(command, "--n-gpu-layers", "N", "Layers on the GPU, or all. The CPU has the others",
             [&runner](const std::string& value) { runner.gpu_layers = gpu_layers(value); });
  add(command, "--n-cpu-moe", runner.cpu_expert_layers, "N",
      "First layers whose experts the CPU has")
      ->check(between(0, std::numeric_limits<int>::max()));
  with_variable(command.add_flag_callback(
      "--cpu-moe", [&runner] { runner.cpu_expert_layers = std::numeric_limits<int>::max(); },
      "The CPU has all experts"));
  add(command, "--routing-counts", runner.routing_counts, "PATH",
      "A GGUF from llama-imatrix: the first device gets the most used experts");
}

void add_cache_flags(CLI::App& command, RunnerOptions& runner) {
  const std::vector cache_types = {TensorType::F16, TensorType::Q8_0};
  add_type_flag(command, "--cache-type-k", runner.key_type, cache_types,
                "Of the cache's keys. Default: f16");
  add_type_flag(command, "--cache-type-v", runner.value_type, cache_types,
                "Of the cache's values. Default: f16");
}

void add_device_flags(CLI::App& command, RunnerOptions& runner) {
  add(command, "--device", runner.device, "NAME,...",
      "cpu, cuda:0, ..., or two. Default: the first GPU, if the model fits");
  add(command, "--kernels", runner.kernels, "NAME",
      "auto, a set that `tessera devices` lists, or on a GPU invariant");
  add(command, "-t,--threads", runner.threads, "N", "CPU threads. Default: one for each core")
      ->transform([](const std::string& value) { return value == "-1" ? "0" : value; })
      ->check(between(0, 1024));
  add_cache_flags(command, runner);
  add_placement_flags(command, runner);
  with_variable(command.add_flag("--no-peer-copy", runner.staged_copies,
                                 "Two GPUs exchange data through the host's memory"));
  with_variable(command.add_option("--flash-attn", "Always on"))
      ->expected(0, 1)
      ->type_name("[on]")
      ->take_last()
      ->check([](const std::string& given) {
        const std::string value = CLI::detail::to_lower(given);
        const bool on = value == "on" || value == "auto" || value == "1" || value == "true";
        return on || value.empty() ? "" : "flash attention is always on";
      });
}

void add_step_flag(CLI::App& command, RunnerOptions& runner) {
  add(command, "--ubatch-size", runner.step_tokens, "N", "Most tokens in one step")
      ->check(between(1, kMostStepTokens));
}

void add_pool_flags(CLI::App& command, RunnerOptions& runner) {
  add(command, "-c,--ctx-size", runner.pool_tokens, "N",
      "Tokens in the pool that all slots share. Default: sized to free memory")
      ->check(between(0, std::numeric_limits<int>::max()));
  add(command, "--parallel", runner.slots, "N", "Slots: sequences that run at once")
      ->transform([](const std::string& value) { return value == "-1" ? "0" : value; })
      ->check(between(0, 1024));
  add(command, "--ctx-checkpoints", runner.saves_per_slot, "N",
      "Most checkpoints of windows and state for each slot. Default: 8")
      ->check(between(0, kMostTokens));
  add(command, "--checkpoint-memory", runner.saves_mib, "MiB",
      "Device memory for all checkpoints. Default: a share of what is free")
      ->check(between(1, kMostTokens));
}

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

void add_serve(CLI::App& app, ServeOptions& options) {
  CLI::App& command = add_command(app, "serve", "Serve a model over OpenAI's and Anthropic's APIs",
                                  options, [&options] { serve(options); });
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
  add_default_flags(command, options.defaults);
  add_idle_flags(command);
}

void add_bench(CLI::App& app, BenchOptions& options) {
  CLI::App& command = add_command(app, "bench", "Measure prefill and decode rates", options,
                                  [&options] { bench(options); });
  const auto add_list = [&](const char* names, std::vector<int>& list, int least,
                            const char* help) {
    add(command, names, list, "N,...", help)->check(between(least, kMostTokens));
  };
  add_list("-p,--n-prompt", options.prompt_tokens, 0, "Prompt tokens; 0 skips. Default: 512");
  add_list("-n,--n-gen", options.generated_tokens, 0, "Tokens to generate; 0 skips. Default: 128");
  add_list("-d,--n-depth", options.depths, 0, "Tokens already in the cache. Default: 0");
  add_list("--ubatch-size", options.step_tokens, 1, "Most prompt tokens in one step");
  add_list("--parallel", options.sequences, 1, "Sequences that generate at once. Default: 1");
  add(command, "-r,--repetitions", options.repetitions, "N", "Timed runs of each test. Default: 5")
      ->check(between(1, 10000));
  with_variable(command.add_option_function<std::string>(
                    "-o,--output",
                    [&options](const std::string& as) { options.json = as == "json"; },
                    "A Markdown table, or JSON"))
      ->type_name("FORMAT")
      ->check(CLI::IsMember({"md", "json"}));
  with_variable(command.add_flag("--json", options.json, "The same as -o json"));
  with_variable(command.add_flag("--breakdown", options.breakdown, "Also time each op"));
  with_variable(command.add_flag("--timeline", options.runner.time_stages,
                                 "Also show when each device ran each step"));
  add_device_flags(command, options.runner);
  add_quantize_flag(command, options.runner);
}

void add_bench_ops(CLI::App& app, BenchOpsOptions& options) {
  CLI::App& command =
      *app.add_subcommand("bench-ops", "Measure each hot kernel against the device's ceilings");
  add(command, "--ops", options.groups, "NAME,...", "Groups of ops to measure. Default: all")
      ->check(CLI::IsMember(op_groups()));
  add(command, "--tokens", options.tokens, "N,...", "Tokens in each product")
      ->check(between(1, 1 << 16));
  add_device_flags(command, options.runner);
  command.callback([&command, &options] {
    refuse_bad_variables(command);
    bench_ops(options);
  });
}

void add_perplexity(CLI::App& app, PerplexityOptions& options) {
  CLI::App& command = add_command(
      app, "perplexity", "Measure how well a model predicts a text", options, [&options] {
        if (options.kl_divergence && options.logits_file.empty())
          throw CLI::RequiredError("with --kl-divergence, --kl-divergence-base");
        if (!options.kl_divergence && options.file.empty()) throw CLI::RequiredError("--file");
        perplexity(options);
      });
  add(command, "-f,--file", options.file, "PATH", "The text, in UTF-8");
  add(command, "-c,--ctx-size", options.chunk_tokens, "N", "Tokens in each chunk. Default: 512")
      ->check(between(4, kMostTokens));
  add(command, "--chunks", options.chunks, "N", "Most chunks to score. Default: all")
      ->check(between(-1, std::numeric_limits<int>::max()));
  add(command, "--kl-divergence-base", options.logits_file, "PATH", "Save the logits in this file");
  with_variable(command.add_flag("--kl-divergence", options.kl_divergence,
                                 "Compare with that file instead, on its tokens"));
  add_step_flag(command, options.runner);
  add_device_flags(command, options.runner);
  add_quantize_flag(command, options.runner);
}

void add_inspect(CLI::App& app, InspectOptions& options) {
  CLI::App& command = add_command(app, "inspect", "Describe a model without loading it", options,
                                  [&options] { inspect(options); });
  with_variable(command.add_flag("--tensors", options.tensors, "Also list every tensor"));
  const CLI::Validator gibibytes = within({0, 1e6});
  add(command, "--gpu-memory", options.gpu_memory, "GIB,...",
      "Show the placement on GPUs with so much free")
      ->check(gibibytes);
  add(command, "--host-memory", options.host_memory, "GIB",
      "And on a host with so much. Default: this one")
      ->check(gibibytes);
  add_pool_flags(command, options.runner);
  add_step_flag(command, options.runner);
  add_cache_flags(command, options.runner);
  add_placement_flags(command, options.runner);
  add_quantize_flag(command, options.runner);
  with_variable(command.add_flag("--json", options.json, "Print JSON"));
}

void add_devices(CLI::App& app, DevicesOptions& options) {
  CLI::App& command = *app.add_subcommand("devices", "List devices, and check their kernels");
  with_variable(command.add_flag("--json", options.json, "Print JSON"));
  command.callback([&options] { devices(options); });
}

void run(const std::vector<std::string>& arguments) {
  ServeOptions serve_options;
  BenchOptions bench_options;
  BenchOpsOptions bench_ops_options;
  PerplexityOptions perplexity_options;
  InspectOptions inspect_options;
  DevicesOptions devices_options;

  CLI::App app("An inference server for language models, with OpenAI's API.", "tessera");
  app.formatter(std::make_shared<HelpFormatter>());
  app.set_version_flag("--version", version);
  app.require_subcommand(1);
  add_serve(app, serve_options);
  add_bench(app, bench_options);
  add_bench_ops(app, bench_ops_options);
  add_perplexity(app, perplexity_options);
  add_inspect(app, inspect_options);
  add_devices(app, devices_options);

  if (arguments.empty() || (app.get_option_no_throw(arguments[0]) == nullptr &&
                            app.get_subcommand_no_throw(arguments[0]) == nullptr))
    throw CLI::ValidationError(
        "name a subcommand: serve, bench, bench-ops, perplexity, inspect or devices");
  try {
    trim_variables();
    app.parse(respell(arguments));
  } catch (const CLI::ExtrasError&) {
    throw FlagError(describe_extras(arguments, app.remaining(true)));
  } catch (const CLI::Success& request) {  // --help or --version
    app.exit(request);
  }
}

int fail(std::string message, int status) {
  std::ranges::replace(message, '\n', ' ');
  fmt::print(stderr, "tessera: {}\n", message);
  return status;
}

}  // namespace
}  // namespace tessera::cli

int main(int argc, char** argv) {
  using namespace tessera::cli;
  std::signal(SIGXFSZ, SIG_IGN);  // A write past `ulimit -f` then fails, as on a full disk.
  try {
    spdlog::set_default_logger(spdlog::stderr_color_mt("tessera"));
    spdlog::set_pattern("%Y-%m-%d %T %^%l%$: %v");
    run({argv + 1, argv + argc});
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
      return fail("the results could not be written to standard output", EXIT_FAILURE);
    return 0;
  } catch (const CLI::Error& error) {
    return fail(fmt::format("{} (see --help)", error.what()), kUsageError);
  } catch (const tessera::FlagError& error) {
    return fail(fmt::format("{} (see --help)", error.what()), kUsageError);
  } catch (const std::bad_alloc&) {
    return fail("out of memory", EXIT_FAILURE);
  } catch (const std::exception& error) {
    return fail(error.what(), EXIT_FAILURE);
  }
}
