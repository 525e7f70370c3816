#include <fmt/format.h>
#include <fmt/ranges.h>
#include <malloc.h>
#include <semaphore.h>
#include <spdlog/spdlog.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <optional>
#include <system_error>
#include <utility>

#include "cli/commands/commands.h"
#include "cli/commands/serve/api_keys.h"
#include "cli/commands/serve/background_log.h"
#include "cli/commands/serve/chat_template.h"
#include "kernels/device/gpu_backend.h"
#include "runtime/model_digest.h"
#include "scheduler/engine.h"
#include "server/http/tls.h"
#include "server/service.h"

namespace tessera::cli {
namespace {

// Clients of llama-server read its build from the start, to know which fields they may send.
constexpr const char* kFingerprint = "b10470-tessera-" TESSERA_VERSION;

// SIGTERM and SIGINT end the process at once, but for the one that wait() is waiting for.
class StopSignal {
 public:
  StopSignal() {
    sem_init(&arrived_, 0, 0);
    std::signal(SIGTERM, on_signal);
    std::signal(SIGINT, on_signal);
  }

  void expect() { expected_ = true; }
  void wait() {
    while (sem_wait(&arrived_) != 0) continue;
  }

 private:
  static void on_signal(int number) {
    if (!expected_.exchange(false)) std::_Exit(128 + number);
    sem_post(&arrived_);
  }

  static inline std::atomic<bool> expected_ = false;
  static inline sem_t arrived_;
};

struct CachedModel : LoadedModel {
  TierOptions tiers;
};

CachedModel load(const ModelFiles& files, const ServeOptions& options) {
  LoadedModel loaded;
  Digest digest{};
  load_with_drafter(options.speculation, options.model, files, options.runner,
                    [&](const RunnerOptions& runner) {
                      loaded = load_model(files, runner);
                      if (!options.cache.folder.empty())
                        digest = model_digest(files, runner, loaded);
                    });
  TierOptions tiers =
      settle_tiers(options.cache, *loaded.runner->copier(), digest, loaded.description);
  return {std::move(loaded), std::move(tiers)};
}

struct Backend {
  Backend(const ModelFiles& files, const ServeOptions& options)
      : tokenizer(read_tokenizer(files)),
        chat_template(
            choose_template(files, options.chat_template_file, options.chat_template, tokenizer)),
        loaded(load(files, options)),
        engine(*loaded.runner, loaded.tiers),
        served{.name = options.aliases.empty() ? options.model.name() : options.aliases.front(),
               .engine = engine,
               .tokenizer = tokenizer,
               .chat_template = chat_template,
               .created = std::time(nullptr),
               .defaults = settle_defaults(options.defaults, files),
               .labels = {options.aliases, options.tags,
                          std::filesystem::path(files.path()).filename()},
               .max_context = options.max_context,
               .fingerprint = kFingerprint} {
    check_default_fields(served);
    if (std::cmp_less(served.context(), options.max_context))
      spdlog::warn(
          "--max-model-len is lowered to the {} tokens that the model and the KV cache allow",
          served.context());
  }

  Tokenizer tokenizer;  // These two come first, because they fail sooner than the weights load.
  std::optional<ChatTemplate> chat_template;
  CachedModel loaded;
  Engine engine;
  ServedModel served;
};

std::string url(const ServeOptions& options, int port) {
  const std::string& host = options.host;
  const bool ipv6 = host.find(':') != std::string::npos;
  return fmt::format("http{}://{}:{}{}", options.certificate_file.empty() ? "" : "s",
                     ipv6 ? "[" + host + "]" : host, port, options.api_prefix);
}

std::optional<std::chrono::seconds> client_timeout(const ServeOptions& options) {
  if (options.timeout_seconds == 0) return std::nullopt;
  return std::chrono::seconds(options.timeout_seconds);
}

// Left alone, glibc has eight arenas for each core, and each keeps what its busiest thread needed.
// This must come before any thread starts, which settles the number.
void limit_arenas() { mallopt(M_ARENA_MAX, 8); }

// Left alone, glibc raises these limits after a large request, and then each arena keeps tens of
// megabytes for good.
void return_large_blocks() {
  constexpr int kLargeBytes = 256 << 10;
  mallopt(M_MMAP_THRESHOLD, kLargeBytes);
  mallopt(M_TRIM_THRESHOLD, 2 * kLargeBytes);
}

// Pages are locked as they are touched, so an unused KV cache or host table takes no RAM.
void lock_memory() {
  if (mlockall(MCL_CURRENT | MCL_ONFAULT) != 0)
    spdlog::warn("--mlock failed: {}; raise the limit with ulimit -l",
                 std::generic_category().message(errno));
}

void drain(Service& service, Engine& engine, HttpServer& http, std::chrono::seconds period) {
  // To send the errors of requests that are cut short.
  constexpr std::chrono::seconds kLastWords{1};
  spdlog::info("finishing the requests in progress, for up to {} s; a second signal stops at once",
               period.count());
  const Clock::time_point deadline = Clock::now() + period;
  if (!service.drain(deadline)) {
    spdlog::warn("ending the requests that are still in progress");
    engine.stop();
    service.drain(Clock::now() + kLastWords);
  }
  http.close(std::max(deadline, Clock::now() + kLastWords));
}

}  // namespace

void serve(ServeOptions options) {
  limit_arenas();
  StopSignal stop;
  const BackgroundLog log(options.log);
  const GatheredKeys gathered = gather_api_keys(options);
  check_cache_flags(options.cache);
  choose_devices(options.runner);
  options.runner.speculation = settle_speculation(options.speculation);

  std::optional<Backend> backend;  // Outlives the connections.
  Service service({.keys = ApiKeys(gathered.keys),
                   .cors = Cors(options.cors_origins),
                   .hosts = AllowedHosts(options.allowed_hosts, options.host),
                   .prefix = options.api_prefix,
                   .page = !options.no_page,
                   .slots = !options.no_slots,
                   .public_metrics = options.public_metrics});
  std::optional<TlsContext> tls;
  if (!options.certificate_file.empty())
    tls.emplace(options.certificate_file, options.private_key_file);
  // Listening comes first: a busy port is found at once, and /health can say "loading".
  HttpServer http(options.host, options.port, service, client_timeout(options),
                  tls ? &*tls : nullptr);
  backend.emplace(options.model.open(options.runner.rope), options);
  return_large_blocks();
  if (options.lock_memory) lock_memory();

  if (!options.ignored.empty()) spdlog::info("ignoring {}", options.ignored);
  if (gpu::backend_name().empty() && options.runner.gpu_layers > 0)
    spdlog::warn(
        "-ngl asks for a GPU, but this build has only the CPU: build with BACKEND=cuda or hip");
  for (const std::string& line : backend->loaded.description) spdlog::info("{}", line);
  if (const std::optional<ChatTemplate>& chat_template = backend->chat_template)
    for (const std::string& name : chat_template->unknown_names())
      spdlog::warn("the chat template uses {}, which tessera lacks: chats that need it will fail",
                   name);
  if (service.is_exposed())
    spdlog::warn("anyone who can reach {} can use this server: set --api-key", options.host);
  if (!gathered.keys.empty())
    spdlog::info("requests need a key from {}", fmt::join(gathered.sources, " or "));
  stop.expect();
  service.serve(backend->served);
  spdlog::info("serving {} at {}", backend->served.name, url(options, http.port()));

  stop.wait();
  drain(service, backend->engine, http, std::chrono::seconds(options.drain_seconds));
}

}  // namespace tessera::cli
