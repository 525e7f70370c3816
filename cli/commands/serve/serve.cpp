#include <fmt/format.h>
#include <fmt/ranges.h>
#include <malloc.h>
#include <semaphore.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <optional>
#include <utility>

#include "cli/commands/commands.h"
#include "cli/commands/serve/api_keys.h"
#include "cli/commands/serve/background_log.h"
#include "cli/commands/serve/model_loader.h"
#include "server/http/tls.h"
#include "server/service.h"

namespace tessera::cli {
namespace {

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

RegistryOptions registry_options(const ServeOptions& options,
                                 const std::function<std::vector<ServeOptions>()>& list) {
  if (!options.several.any()) return {.list = [&] { return std::vector{list_model(options)}; }};
  const auto list_all = [&] {
    std::vector<ListedModel> models;
    for (ServeOptions& own : list()) {
      if (!own.fault.empty()) spdlog::warn("{} cannot load: {}", own.aliases.front(), own.fault);
      models.push_back(list_model(std::move(own)));
    }
    if (models.empty())
      throw std::runtime_error(
          "--models-dir and --models-preset name no model: a folder needs "
          "GGUF files or models' folders, and a preset needs [sections]");
    return models;
  };
  return {.list = list_all,
          .by_name = true,
          .max_loaded = options.several.max_loaded,
          .autoload = !options.several.no_autoload,
          .fingerprint = kFingerprint};
}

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

void drain(Service& service, ModelRegistry& models, HttpServer& http, std::chrono::seconds period) {
  // To send the errors of requests that are cut short.
  constexpr std::chrono::seconds kLastWords{1};
  spdlog::info("finishing the requests in progress, for up to {} s; a second signal stops at once",
               period.count());
  const Clock::time_point deadline = Clock::now() + period;
  if (!service.drain(deadline)) {
    spdlog::warn("ending the requests that are still in progress");
    models.stop();
    service.drain(Clock::now() + kLastWords);
  }
  http.close(std::max(deadline, Clock::now() + kLastWords));
}

}  // namespace

void serve(const ServeOptions& options, const std::function<std::vector<ServeOptions>()>& list) {
  limit_arenas();
  StopSignal stop;
  const BackgroundLog log(options.log);
  const GatheredKeys gathered = gather_api_keys(options);

  std::optional<ModelRegistry> models;  // Outlives the connections.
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
  models.emplace(registry_options(options, list));
  if (!options.several.any()) models->load_now("");
  return_large_blocks();

  if (options.several.any() && !options.ignored.empty())
    spdlog::info("ignoring {}", options.ignored);
  if (service.is_exposed())
    spdlog::warn("anyone who can reach {} can use this server: set --api-key", options.host);
  if (!gathered.keys.empty())
    spdlog::info("requests need a key from {}", fmt::join(gathered.sources, " or "));
  stop.expect();
  service.serve(*models);
  std::vector<std::string> names;
  for (const ModelStatus& status : models->statuses()) names.push_back(status.name);
  spdlog::info("serving {} at {}", fmt::join(names, ", "), url(options, http.port()));

  stop.wait();
  drain(service, *models, http, std::chrono::seconds(options.drain_seconds));
}

}  // namespace tessera::cli
