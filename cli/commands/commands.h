// The subcommands. Each throws a std::exception whose message is one line, fit to show a user.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cli/commands/serve/background_log.h"
#include "cli/commands/serve/cache_tiers.h"
#include "cli/commands/serve/projector.h"
#include "cli/commands/serve/request_defaults.h"
#include "cli/model.h"
#include "cli/speculation.h"
#include "runtime/load.h"

namespace tessera::cli {

struct SeveralModels {
  std::string folder;   // --models-dir
  std::string presets;  // --models-preset
  int max_loaded = 4;   // 0: as many as fit.
  bool no_autoload = false;

  bool any() const { return !folder.empty() || !presets.empty(); }
};

struct ServeOptions {
  ModelSource model;
  RunnerOptions runner;
  SpeculationFlags speculation;
  ProjectorFlags projector;
  CacheFlags cache;
  std::string host = "127.0.0.1";
  int port = 8080;
  std::vector<std::string> api_keys;  // Each is a list, as it was typed.
  std::string api_key_file;
  std::vector<std::string> cors_origins;
  std::vector<std::string> allowed_hosts;
  std::string api_prefix;
  std::string certificate_file, private_key_file;
  std::vector<std::string> aliases;  // The first is the model's name.
  std::vector<std::string> tags;
  std::string chat_template;
  std::string chat_template_file;
  int max_context = 0;
  LogOptions log;
  std::string ignored;  // For the log: the flags that change nothing, and why.
  DefaultFlags defaults;
  int timeout_seconds = 0;  // 0: the default read and write timeouts.
  int drain_seconds = 300;
  bool lock_memory = false;
  bool no_page = false;
  bool no_slots = false;
  bool public_metrics = false;
  int sleep_idle_seconds = -1;  // Never.
  SeveralModels several;

  // Of one model among several.
  bool load_on_startup = false;
  std::string settings;  // As in ListedModel.
  std::string fault;     // If not empty, why it cannot load.
};

// Every combination of the lists is measured.
struct BenchOptions {
  ModelSource model;
  RunnerOptions runner;
  std::vector<int> prompt_tokens{512};
  std::vector<int> generated_tokens{128};
  std::vector<int> depths{0};
  std::vector<int> step_tokens;  // Empty: the device's default.
  std::vector<int> sequences{1};
  int repetitions = 5;
  bool json = false;
  bool breakdown = false;
};

struct BenchOpsOptions {
  RunnerOptions runner;
  std::vector<int> tokens;          // Rows of each GEMM. Empty: a few that suit the device.
  std::vector<std::string> groups;  // Of op_groups(). Empty: all.
};

struct PerplexityOptions {
  ModelSource model;
  RunnerOptions runner;
  std::string file;
  int chunk_tokens = 512;
  int chunks = -1;          // All.
  std::string logits_file;  // Written if named, or with `kl_divergence` read in place of `file`.
  bool kl_divergence = false;
};

struct InspectOptions {
  ModelSource model;
  ProjectorFlags projector;
  RunnerOptions runner;
  SpeculationFlags speculation;
  std::vector<double> gpu_memory;  // In GiB. With either of these, the placement is shown.
  std::optional<double> host_memory;
  bool tensors = false;
  bool json = false;
};

struct DevicesOptions {
  bool json = false;
  bool report = false;
};

// Returns once SIGTERM or SIGINT has drained it. `list` gives the options of each of several
// models.
void serve(const ServeOptions& options, const std::function<std::vector<ServeOptions>()>& list);
void bench(BenchOptions options);
void bench_ops(const BenchOpsOptions& options);
std::vector<std::string> op_groups();
void perplexity(PerplexityOptions options);
void inspect(const InspectOptions& options);
void devices(const DevicesOptions& options);

std::string version();  // With the back ends of this build.

}  // namespace tessera::cli
