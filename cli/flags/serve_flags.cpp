#include "cli/flags/serve_flags.h"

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

// Flags that change nothing, so that a command line for llama-server runs as it is.
void add_idle_flags(CLI::App& command) {
  for (const char* const name : {"--jinja", "--kv-unified", "--metrics", "--cont-batching",
                                 "--no-context-shift", "--no-mmproj"})
    with_variable(command.add_flag(name, "Always so"));
  add_parsed(command, "--reasoning-format", "FORMAT", "Always in reasoning_content",
             [](const std::string&) {})
      ->check(CLI::IsMember({"auto", "deepseek"}));
  with_variable(command.add_flag("--no-mmap", "No effect"));
  with_variable(command.add_option("-b,--batch-size", "No effect: see -ub"))
      ->type_name("N")
      ->take_last()
      ->check(between(1, kMaxTokens));
}

void add_cache_flags(CLI::App& command, CacheFlags& cache) {
  add(command, "--cache-ram", cache.ram_mib, "MIB",
      "RAM for prompts that the KV cache evicts; 0: none, -1: what is free. Default: up to 8192")
      ->check(between(CacheFlags::kNoLimit, kMaxMib));
  add(command, "--cache-dir", cache.folder, "PATH",
      "A folder that keeps prompts across restarts. Default: none")
      ->check([](const std::string& path) { return path.empty() ? "it needs a path" : ""; });
  add(command, "--cache-disk", cache.disk_mib, "MIB", "The size of that folder. Default: 32768")
      ->check(between(1, kMaxMib));
}

}  // namespace

void add_serve(CLI::App& app, ServeOptions& options) {
  CLI::App& command = add_command(app, "serve", "Serve a model over OpenAI's and Anthropic's APIs",
                                  options.model, [&options] { serve(options); });
  add(command, "--host", options.host, "HOST", "Address to listen on. Default: 127.0.0.1");
  add(command, "--port", options.port, "N", "Port to listen on; 0 takes a free one. Default: 8080")
      ->check(between(0, 65535));
  add(command, "--api-key", options.api_keys, "KEY,...", "Keys, of which a request must bear one")
      ->delimiter('\0');  // A key in quotes may have a comma.
  add(command, "--api-key-file", options.api_key_file, "PATH",
      "A file with such a key on each line")
      ->check([](const std::string& path) { return path.empty() ? "it needs a path" : ""; });
  add(command, "--cors-origins", options.cors_origins, "ORIGIN,...",
      "Web pages that may call the API: http://HOST:PORT, localhost or *. Default: none")
      ->transform(trimmed);
  add(command, "--allowed-hosts", options.allowed_hosts, "NAME,...",
      "Public names, such as a proxy's, under which a server without a key answers")
      ->transform(trimmed);
  add(command, "--chat-template-file", options.chat_template_file, "PATH",
      "A Jinja template to use in place of the model's");
  add(command, "-a,--alias", options.alias, "NAME", "The model's name in the API");
  add(command, "--timeout", options.timeout_seconds, "SECONDS",
      "How long a client may stall. Default: 30 while it sends, 60 while it receives")
      ->check(between(1, kMaxSeconds));
  add(command, "--drain-timeout", options.drain_seconds, "SECONDS",
      "How long requests may go on after SIGTERM. Default: 300")
      ->check(between(0, kMaxSeconds));
  with_variable(command.add_flag("--no-webui", options.no_page, "Do not serve the page at /"));
  with_variable(
      command.add_flag("--public-metrics", options.public_metrics, "/metrics needs no key"));
  with_variable(
      command.add_flag("--mlock", options.lock_memory, "Keep the model in RAM, never in swap"));
  with_variable(command.add_flag_callback(
      "--no-warmup", [&options] { options.runner.warm_up = false; },
      "Leave loading the GPU's kernels to the first request"));
  add_pool_flags(command, options.runner);
  add_cache_flags(command, options.cache);
  add_step_flag(command, options.runner);
  add_device_flags(command, options.runner);
  add_quantize_flag(command, options.runner);
  add_rope_flags(command, options.runner.rope);
  add_speculation_flags(command, options.speculation);
  add_default_flags(command, options.defaults);
  add_idle_flags(command);
}

}  // namespace tessera::cli
