#include "server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/metric_family.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <chrono>
#include <span>
#include <vector>

namespace tessera {
namespace {

using prometheus::MetricType;

prometheus::MetricFamily by_position(const char* name, std::span<const int64_t> counts,
                                     const char* help) {
  prometheus::MetricFamily family{name, help, MetricType::Counter, {}};
  for (const int64_t count : counts) {
    prometheus::ClientMetric& sample = family.metric.emplace_back();
    sample.label = {{"position", std::to_string(family.metric.size())}};
    sample.counter.value = static_cast<double>(count);
  }
  return family;
}

// The engine keeps its own figures, so they are read at each scrape.
void add_engine(const Engine& engine, std::vector<prometheus::MetricFamily>& families) {
  const auto add = [&families](MetricType type, const char* name, auto value, const char* help) {
    prometheus::ClientMetric sample;
    sample.counter.value = sample.gauge.value = static_cast<double>(value);
    families.push_back({name, help, type, {sample}});
  };
  const EngineStats stats = engine.stats();
  const MetricType counter = MetricType::Counter;
  add(counter, "tessera_prompt_tokens_computed_total", stats.prompt_tokens,
      "Prompt tokens that went through the model.");
  add(counter, "tessera_prompt_tokens_cached_total", stats.cached_tokens,
      "Prompt tokens taken from the cache.");
  add(counter, "tessera_prompt_tokens_loaded_total", stats.loaded_tokens,
      "Prompt tokens in hits that needed RAM or the disk.");
  add(counter, "tessera_prompt_tokens_unresumed_total", stats.unresumed_tokens,
      "Prompt tokens that matched the cache, but were computed for lack of a checkpoint.");
  add(counter, "tessera_cache_ram_written_bytes_total", stats.tiers.saved_bytes,
      "Bytes copied from the KV cache to RAM.");
  add(counter, "tessera_cache_ram_read_bytes_total", stats.tiers.loaded_bytes,
      "Bytes copied from RAM to the KV cache.");
  add(counter, "tessera_cache_disk_written_bytes_total", stats.tiers.written_bytes,
      "Bytes written to the cache's folder.");
  add(counter, "tessera_cache_disk_read_bytes_total", stats.tiers.read_bytes,
      "Bytes read from the cache's folder.");
  add(counter, "tessera_cache_disk_errors_total", stats.tiers.disk_errors,
      "Files of the cache that could not be written, or were damaged or gone.");
  add(counter, "tessera_expert_cache_hits_total", stats.experts.hits,
      "Uses of an offloaded expert that was cached in VRAM.");
  add(counter, "tessera_expert_cache_misses_total", stats.experts.misses,
      "Uses of an offloaded expert that was fetched, or computed by the CPU.");
  add(counter, "tessera_generated_tokens_total", stats.generated_tokens, "Tokens generated.");
  add(counter, "tessera_steps_total", stats.steps, "Steps of the scheduler.");
  add(counter, "tessera_preemptions_total", stats.preemptions,
      "Sequences that gave up their slot because the pool was full.");
  add(counter, "tessera_attention_tiles_visited_total", stats.tiles.visited,
      "Pairs of a query tile and a key tile that attention computed, over all layers.");
  add(counter, "tessera_attention_tiles_skipped_total", stats.tiles.skipped,
      "Fully masked pairs of tiles that attention never loaded, over all layers.");
  families.push_back(by_position("tessera_draft_tokens_total", stats.drafted,
                                 "Draft tokens that were verified, by their position in a draft."));
  families.push_back(by_position("tessera_draft_tokens_accepted_total", stats.accepted,
                                 "Draft tokens that were accepted, by their position in a draft."));

  const MetricType gauge = MetricType::Gauge;
  add(gauge, "tessera_slots", engine.limits().slots, "Sequences that can run at once.");
  add(gauge, "tessera_sequences_running", stats.running, "Sequences that have a slot.");
  add(gauge, "tessera_sequences_queued", stats.queued, "Sequences that wait for a slot.");
  add(gauge, "tessera_kv_pages", engine.limits().pages, "Pages in the pool.");
  add(gauge, "tessera_kv_pages_used", stats.pages_used, "Pages held by running sequences.");
  add(gauge, "tessera_kv_pages_cached", stats.pages_cached, "Pages kept only for reuse.");
  add(gauge, "tessera_cache_ram_bytes", stats.tiers.host_bytes, "Prompts kept in RAM.");
  add(gauge, "tessera_cache_disk_bytes", stats.tiers.disk_bytes, "Prompts kept on the disk.");
  add(gauge, "tessera_busy_step_tokens", stats.busy_step_tokens,
      "Most prompt tokens in a step beside decoding sequences.");

  // Under the names that routers and Kubernetes' inference gateways read.
  add(gauge, "vllm:num_requests_running", stats.running, "Sequences that have a slot.");
  add(gauge, "vllm:num_requests_waiting", stats.queued, "Sequences that wait for a slot.");
  add(gauge, "vllm:kv_cache_usage_perc",
      static_cast<double>(stats.pages_used) / engine.limits().pages,
      "The part of the pool that running sequences hold, from 0 to 1.");
  add(gauge, "vllm:cache_config_info", 1, "The size and number of the pool's pages, as labels.");
  families.back().metric[0].label = {{"block_size", std::to_string(kPageTokens)},
                                     {"num_gpu_blocks", std::to_string(engine.limits().pages)}};
}

double seconds(Clock::duration span) { return std::chrono::duration<double>(span).count(); }

}  // namespace

struct Metrics::Families {
  prometheus::Registry registry;
  prometheus::Family<prometheus::Counter>& responses =
      prometheus::BuildCounter()
          .Name("tessera_http_responses_total")
          .Help("Responses by route and status; 499 if the client left before one.")
          .Register(registry);

  prometheus::Counter& counter(const char* name, const char* help) {
    return prometheus::BuildCounter().Name(name).Help(help).Register(registry).Add({});
  }

  prometheus::Histogram& histogram(const char* name, const char* help,
                                   const std::vector<double>& bounds) {
    return prometheus::BuildHistogram().Name(name).Help(help).Register(registry).Add({}, bounds);
  }

  prometheus::Counter& failures = counter("tessera_generation_failures_total",
                                          "Requests that failed after they had been accepted.");
  prometheus::Counter& lookups =
      counter("tessera_cache_lookups_total", "Sequences whose prompt has been read.");
  prometheus::Counter& hits = counter("tessera_cache_hits_total",
                                      "Sequences that took part of their prompt from the cache.");
  prometheus::Histogram& queue_wait =
      histogram("tessera_queue_wait_seconds", "The time until a sequence first had a slot.",
                {0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300});
  prometheus::Histogram& first_token =
      histogram("tessera_time_to_first_token_seconds",
                "The time from a request's arrival to a sequence's first token.",
                {0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320});
  prometheus::Histogram& token_gap =
      histogram("tessera_inter_token_seconds", "The time between two tokens of a sequence.",
                {0.001, 0.002, 0.004, 0.006, 0.008, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2,
                 0.5, 1, 5});
};

Metrics::Metrics() : families_(std::make_unique<Families>()) {}

Metrics::~Metrics() = default;

void Metrics::count_response(std::string_view route, int status) {
  families_->responses.Add({{"route", std::string(route)}, {"status", std::to_string(status)}})
      .Increment();
}

void Metrics::count_first_token(const Beginning& beginning, Clock::duration since_arrival) {
  families_->lookups.Increment();
  if (beginning.cached_tokens > 0) families_->hits.Increment();
  families_->queue_wait.Observe(seconds(beginning.admitted - beginning.submitted));
  families_->first_token.Observe(seconds(since_arrival));
}

void Metrics::count_next_token(Clock::duration gap) { families_->token_gap.Observe(seconds(gap)); }

void Metrics::count_failure() { families_->failures.Increment(); }

std::string Metrics::render(const Engine* engine) const {
  std::vector<prometheus::MetricFamily> families = families_->registry.Collect();
  if (engine != nullptr) add_engine(*engine, families);
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace tessera
