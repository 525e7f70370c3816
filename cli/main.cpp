// The command line. Flags are spelled as in llama.cpp wherever they mean the same.
#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "cli/commands/commands.h"
#include "cli/flags/arguments.h"
#include "cli/flags/flags.h"
#include "cli/flags/model_flags.h"
#include "cli/flags/model_list.h"
#include "cli/flags/serve_flags.h"
#include "cli/flags/speculation_flags.h"
#include "runtime/placement/plan.h"

namespace tessera::cli {
namespace {

constexpr int kUsageError = 2;

class HelpFormatter final : public CLI::Formatter {
 public:
  std::string make_option_name(const CLI::Option* option, bool positional) const override {
    const std::string names = Formatter::make_option_name(option, positional);
    const std::string_view brief = brief_spelling(names);
    return brief.empty() ? names : fmt::format("{},{}", brief, names);
  }
};

void add_bench(CLI::App& app, BenchOptions& options) {
  CLI::App& command = add_command(app, "bench", "Measure prefill and decode rates", options.model,
                                  [&options] { bench(options); });
  const auto add_list = [&](const char* names, std::vector<int>& list, int least,
                            const char* help) {
    add(command, names, list, "N,...", help)->check(between(least, kMaxTokens));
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
  add_rope_flags(command, options.runner.rope);
}

void add_bench_ops(CLI::App& app, BenchOpsOptions& options) {
  CLI::App& command =
      *app.add_subcommand("bench-ops", "Measure each hot kernel against the device's peak rates");
  add(command, "--ops", options.groups, "NAME,...", "Groups of ops to measure. Default: all")
      ->check(CLI::IsMember(op_groups()));
  add(command, "--tokens", options.tokens, "N,...", "Tokens in each GEMM")
      ->check(between(1, 1 << 16));
  add_device_flags(command, options.runner);
  command.callback([&command, &options] {
    refuse_bad_variables(command);
    bench_ops(options);
  });
}

void add_perplexity(CLI::App& app, PerplexityOptions& options) {
  CLI::App& command = add_command(
      app, "perplexity", "Measure how well a model predicts a text", options.model, [&options] {
        if (options.kl_divergence && options.logits_file.empty())
          throw CLI::RequiredError("with --kl-divergence, --kl-divergence-base");
        if (!options.kl_divergence && options.file.empty()) throw CLI::RequiredError("--file");
        perplexity(options);
      });
  add(command, "-f,--file", options.file, "PATH", "The text, in UTF-8");
  add(command, "-c,--ctx-size", options.chunk_tokens, "N", "Tokens in each chunk. Default: 512")
      ->check(between(4, kMaxTokens));
  add(command, "--chunks", options.chunks, "N", "Most chunks to score. Default: all")
      ->check(between(-1, std::numeric_limits<int>::max()));
  add(command, "--kl-divergence-base", options.logits_file, "PATH", "Save the logits in this file");
  with_variable(command.add_flag("--kl-divergence", options.kl_divergence,
                                 "Compare with that file instead, on its tokens"));
  add_step_flag(command, options.runner);
  add_device_flags(command, options.runner);
  add_quantize_flag(command, options.runner);
  add_rope_flags(command, options.runner.rope);
}

void add_inspect(CLI::App& app, InspectOptions& options) {
  CLI::App& command = add_command(app, "inspect", "Describe a model without loading it",
                                  options.model, [&options] { inspect(options); });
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
  add_rope_flags(command, options.runner.rope);
  add_speculation_flags(command, options.speculation);
  add_vision_flags(command, options.projector, options.runner.vision);
  with_variable(command.add_flag("--json", options.json, "Print JSON"));
}

void add_devices(CLI::App& app, DevicesOptions& options) {
  CLI::App& command = *app.add_subcommand("devices", "List devices, and check their kernels");
  CLI::Option* const json = command.add_flag("--json", options.json, "Print JSON");
  with_variable(json);
  with_variable(command.add_flag("--report", options.report, "Also time them, for a bug report"))
      ->excludes(json);
  command.callback([&options] { devices(options); });
}

// llama-server has no subcommand, and in a container it may have only variables.
bool implies_serve(const std::vector<std::string>& arguments) {
  if (arguments.empty())
    return std::ranges::any_of(std::array{"LLAMA_ARG_MODEL", "LLAMA_ARG_HF_REPO",
                                          "LLAMA_ARG_MODELS_DIR", "LLAMA_ARG_MODELS_PRESET"},
                               [](const char* name) { return std::getenv(name) != nullptr; });
  const std::string& first = arguments.front();
  if (first == "-h" || first == "--help" || first == "--version") return false;
  return first.starts_with('-') || first.find_first_of("./") != std::string::npos;
}

void run_serve(CLI::App& app, const std::vector<std::string>& arguments) {
  if (std::ranges::count(arguments, "--list-devices") > 0) return devices({});
  if (std::ranges::count(arguments, "--version") > 0)
    return app.parse(std::vector<std::string>{"--version"});
  const OwnFlags own = serve_flags();
  Translation line(own);
  line.read_arguments(arguments);
  if (line.has("--help")) return app.parse(std::vector<std::string>{"--help", "serve"});
  const ServeOptions options = read_serve_options(line);
  serve(options, [&] { return list_models(line, options.several); });
}

void run(std::vector<std::string> arguments) {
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

  if (implies_serve(arguments)) arguments.insert(arguments.begin(), "serve");
  if (arguments.empty() || (app.get_option_no_throw(arguments[0]) == nullptr &&
                            app.get_subcommand_no_throw(arguments[0]) == nullptr))
    throw CLI::ValidationError(
        "name a subcommand: serve, bench, bench-ops, perplexity, inspect or devices");
  try {
    trim_variables();
    if (arguments[0] == "serve") return run_serve(app, {arguments.begin() + 1, arguments.end()});
    app.parse(respell(arguments));
  } catch (const CLI::ExtrasError&) {
    throw FlagError(describe_extras(arguments, app.remaining(true)));
  } catch (const CLI::Success& request) {  // --help or --version
    app.exit(request);
  }
}

// A closed descriptor's number would go to the next file or socket, and the log with it. Writing to
// a closed standard output still fails, so that lost results are reported.
void reserve_standard_descriptors() {
  for (const int descriptor : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO})
    if (fcntl(descriptor, F_GETFD) < 0)
      open("/dev/null", descriptor == STDERR_FILENO ? O_WRONLY : O_RDONLY);
}

int fail(std::string message, int status) {
  std::ranges::replace(message, '\n', ' ');
  constexpr int kTimeoutMs = 2000;  // A pipe that nobody reads must not keep the process alive.
  pollfd output{.fd = STDERR_FILENO, .events = POLLOUT};
  if (poll(&output, 1, kTimeoutMs) > 0) std::fprintf(stderr, "tessera: %s\n", message.c_str());
  return status;
}

}  // namespace
}  // namespace tessera::cli

int main(int argc, char** argv) {
  using namespace tessera::cli;
  reserve_standard_descriptors();
  std::signal(SIGXFSZ, SIG_IGN);  // A write past `ulimit -f` then fails, as on a full disk.
  try {
    spdlog::set_default_logger(spdlog::stderr_color_mt("tessera"));
    spdlog::set_pattern("%Y-%m-%d %T %^%l%$: %v");
    run({argv + 1, argv + argc});
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
      return fail("the results could not be written to standard output", EXIT_FAILURE);
    return 0;
  } catch (const FlagFaults& faults) {
    for (const std::string& line : faults.lines)
      fail(&line == &faults.lines.back() ? line + " (see --help)" : line, kUsageError);
    return kUsageError;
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
