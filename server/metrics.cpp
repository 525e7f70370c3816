#include "server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/metric_family.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <cstdint>
#include <vector>

namespace tessera {
namespace {

using prometheus::MetricType;

// The engine keeps its own figures, so they are read at each scrape.
void add_engine(const Engine& engine, std::vector<prometheus::MetricFamily>& families) {
  const auto add = [&families](MetricType type, const char* name, int64_t value, const char* help) {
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
  add(counter, "tessera_generated_tokens_total", stats.generated_tokens, "Tokens generated.");
  add(counter, "tessera_steps_total", stats.steps, "Forward passes.");
  add(counter, "tessera_preemptions_total", stats.preemptions,
      "Sequences that gave up their slot because the pool was full.");
  add(counter, "tessera_attention_tiles_visited_total", stats.tiles.visited,
      "Pairs of a query tile and a key tile that attention computed, over all layers.");
  add(counter, "tessera_attention_tiles_skipped_total", stats.tiles.skipped,
      "Fully masked pairs of tiles that attention never loaded, over all layers.");

  const MetricType gauge = MetricType::Gauge;
  add(gauge, "tessera_slots", engine.limits().slots, "Sequences that can run at once.");
  add(gauge, "tessera_sequences_running", stats.running, "Sequences that have a slot.");
  add(gauge, "tessera_sequences_queued", stats.queued, "Sequences that wait for a slot.");
  add(gauge, "tessera_kv_pages", engine.limits().pages, "Pages in the pool.");
  add(gauge, "tessera_kv_pages_used", stats.pages_used, "Pages held by running sequences.");
  add(gauge, "tessera_kv_pages_cached", stats.pages_cached, "Pages kept only for reuse.");
}

}  // namespace

struct Metrics::Families {
  prometheus::Registry registry;
  prometheus::Family<prometheus::Counter>& responses =
      prometheus::BuildCounter()
          .Name("tessera_http_responses_total")
          .Help("Responses by route and status; 499 if the client left before one.")
          .Register(registry);
};

Metrics::Metrics() : families_(std::make_unique<Families>()) {}

Metrics::~Metrics() = default;

void Metrics::count_response(std::string_view route, int status) {
  families_->responses.Add({{"route", std::string(route)}, {"status", std::to_string(status)}})
      .Increment();
}

std::string Metrics::render(const Engine* engine) const {
  std::vector<prometheus::MetricFamily> families = families_->registry.Collect();
  if (engine != nullptr) add_engine(*engine, families);
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace tessera
