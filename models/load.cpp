#include "models/load.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "models/device_runner.h"
#include "models/family.h"
#include "models/sizing.h"
#include "weights/file.h"

namespace tessera {
namespace {

// A GPU loads kernels and records graphs on first use, which the first request should not pay for.
void warm_up(Runner& runner) {
  const RunnerLimits& limits = runner.limits();
  const int length = std::min(limits.step_tokens, limits.context - 1);
  if (length == 0) return;
  const std::vector<Token> prompt(length, 0);
  std::vector<int32_t> pages(length / kPageTokens + 1);
  std::iota(pages.begin(), pages.end(), 0);
  const std::span prompt_pages = std::span(pages).first((length - 1) / kPageTokens + 1);

  runner.start(0, {}, {});
  for (StepSpan span : {StepSpan{.tokens = prompt, .pages = prompt_pages, .sample = true},
                        StepSpan{.position = length, .pages = pages, .sample = true}}) {
    span.window_pages = span.pages;
    runner.launch({&span, 1});
    runner.collect();
  }
}

std::string format_count(int64_t count) {
  const auto value = static_cast<double>(count);
  return value >= 1e9 ? fmt::format("{:.2f}B", value / 1e9) : fmt::format("{:.1f}M", value / 1e6);
}

std::string describe_retention(const DeviceRunner& runner, const RunnerOptions& options) {
  const RunnerLimits& limits = runner.limits();
  const Retention& kept = limits.retention;
  const CacheBytes bytes = cache_bytes(runner.shape(), options);
  const int live_pages = live_window_pages(kept.window, batch_limits(limits));
  return fmt::format("windows and state: {} for the slots and a step, {} for saved prefixes",
                     format_bytes(live_pages * bytes.window_page + limits.slots * bytes.state),
                     format_bytes((kept.window_pages - live_pages) * bytes.window_page +
                                  kept.saved_states * bytes.state));
}

std::vector<std::string> describe(const ModelSummary& model, const DeviceInfo& device,
                                  const DeviceRunner& runner, RunnerOptions options) {
  const RunnerLimits& limits = runner.limits();
  const size_t pool_tokens = size_t{kPageTokens} * limits.pages;
  const std::string quantised =
      options.quantise ? fmt::format(" (quantised to {})", traits_of(*options.quantise).name) : "";
  const bool types_ignored =
      std::ranges::any_of(runner.shape().layers, &LayerShape::values_are_keys) &&
      (options.key_type != TensorType::F16 || options.value_type != TensorType::F16);
  if (types_ignored) options.key_type = options.value_type = TensorType::F16;
  std::vector<std::string> lines = {
      fmt::format("model: {}, {} parameters in {} layers, trained for {} tokens", model.family,
                  format_count(model.parameters), model.layers, model.context),
      fmt::format("device: {}, {}, kernels {}", device.name, device.description, device.kernels),
      fmt::format("memory: weights {}{}, cache {} ({} keys, {} values), working {}",
                  format_bytes(model.weight_bytes), quantised,
                  format_bytes(pool_tokens * model.cache_bytes_per_token),
                  traits_of(options.key_type).name, traits_of(options.value_type).name,
                  format_bytes(runner.memory().working)),
      fmt::format("limits: {} slots share {} tokens; at most {} in a request and {} in a step",
                  limits.slots, pool_tokens, limits.context, limits.step_tokens),
  };
  if (limits.retention.needs_saves()) lines.push_back(describe_retention(runner, options));
  if (types_ignored)
    lines.emplace_back("-ctk and -ctv are ignored: this model's cache is always F16");
  return lines;
}

}  // namespace

ModelSummary summarise_model(const ModelFiles& files, const RunnerOptions& options) {
  WeightSet weights(files, options.quantise);
  const ModelShape shape = read_family(files, weights)->shape();
  const CacheBytes bytes = cache_bytes(shape, options);
  return {.family = shape.family,
          .layers = shape.layer_count(),
          .width = shape.width,
          .attention = shape.attention,
          .vocab = shape.vocab,
          .context = shape.context,
          .parameters = weights.parameters(),
          .weight_bytes = weights.bytes(),
          .cache_bytes_per_token = bytes.page / kPageTokens,
          .window_bytes = bytes.window_page * pages_in_window(shape.window()),
          .state_bytes = bytes.state};
}

LoadedModel load_model(const ModelFiles& files, const RunnerOptions& options) {
  const std::string name = options.device.empty() ? device_names().front() : options.device;
  return load_model(
      files, open_device(name, {.kernels = options.kernels, .threads = options.threads}), options);
}

LoadedModel load_model(const ModelFiles& files, std::unique_ptr<Device> device,
                       const RunnerOptions& options) {
  LoadedModel model{.summary = summarise_model(files, options), .device = device->info()};
  auto runner = std::make_unique<DeviceRunner>(files, std::move(device), options);
  if (is_gpu(model.device)) warm_up(*runner);
  model.description = describe(model.summary, model.device, *runner, options);
  model.runner = std::move(runner);
  return model;
}

}  // namespace tessera
