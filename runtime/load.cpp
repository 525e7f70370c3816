#include "runtime/load.h"

#include <algorithm>
#include <array>
#include <map>
#include <string_view>
#include <utility>

#include "kernels/offload/offload.h"
#include "models/family.h"
#include "runtime/device_runner.h"
#include "runtime/memory/sizing.h"
#include "runtime/placement/device_pool.h"
#include "runtime/placement/outline.h"
#include "runtime/tensor_parallel/parallel_runner.h"
#include "runtime/vision/device_encoder.h"
#include "runtime/warm_up.h"
#include "weights/file.h"

namespace tessera {
namespace {

std::string format_count(int64_t count) {
  const auto value = static_cast<double>(count);
  return value >= 1e9 ? fmt::format("{:.2f}B", value / 1e9) : fmt::format("{:.1f}M", value / 1e6);
}

std::string describe_retention(const RunnerLimits& limits, const CacheBytes& bytes) {
  const Retention& kept = limits.retention;
  const int live_pages = live_window_pages(kept.window, limits);
  const std::string count =
      kept.checkpoint_slots > 0 ? fmt::format(" ({} checkpoints)", kept.checkpoint_slots) : "";
  return fmt::format("windows and state: {} for the slots and a step, {} for saved prefixes{}",
                     format_bytes(live_pages * bytes.window_page +
                                  limits.slots * (bytes.state + bytes.draft_state +
                                                  limits.max_drafts * bytes.draft_log)),
                     format_bytes((kept.window_pages - live_pages) * bytes.window_page +
                                  kept.checkpoint_slots * bytes.state),
                     count);
}

std::string describe_limits(const RunnerLimits& limits) {
  return fmt::format("{} slots share {} tokens; at most {} in a request and {} in a step",
                     limits.slots, size_t{kPageTokens} * limits.pages, limits.context,
                     limits.step_tokens);
}

std::vector<std::string> describe(const LoadedModel& loaded, const LoadReport& report,
                                  const std::vector<std::string>& placement,
                                  RunnerOptions options) {
  const ModelSummary& model = loaded.summary;
  const RunnerLimits& limits = loaded.runner->limits();
  const std::string quantised =
      options.quantise ? fmt::format(" (quantised to {})", traits_of(*options.quantise).name) : "";
  const bool types_ignored =
      (model.pooler.bidirectional ||
       std::ranges::any_of(report.shapes.front()->layers, &LayerShape::values_are_keys)) &&
      (options.key_type != TensorType::F16 || options.value_type != TensorType::F16);
  if (types_ignored) options.key_type = options.value_type = TensorType::F16;
  CacheBytes bytes;
  for (const ModelShape* shape : report.shapes) bytes += cache_bytes(*shape, options.cache_types());
  std::vector<std::string> lines = {
      fmt::format("model: {}, {} parameters in {} layers, trained for {} tokens", model.family,
                  format_count(model.parameters), model.layers, model.context),
  };
  for (const DeviceInfo& device : loaded.devices)
    lines.push_back(
        fmt::format("device: {}, {}, kernels {}", device.name, device.description, device.kernels));
  for (const std::string& line : placement) lines.push_back("placement: " + line);
  if (report.offload != nullptr) lines.push_back("offload: " + report.offload->describe());
  if (loaded.devices.size() > 1)
    lines.emplace_back(report.has_peers ? "link: peer copies" : "link: through the host's memory");
  size_t working = 0;
  for (const MemoryBudget& memory : report.memory) working += memory.working;
  lines.push_back(fmt::format(
      "memory: weights {}{}, cache {} ({} keys, {} values), working {}",
      format_bytes(model.weight_bytes), quantised, format_bytes(limits.pages * bytes.page),
      traits_of(options.key_type).name, traits_of(options.value_type).name, format_bytes(working)));
  lines.push_back("limits: " + describe_limits(limits));
  if (limits.retention.needs_checkpoints()) lines.push_back(describe_retention(limits, bytes));
  if (types_ignored)
    lines.emplace_back("-ctk and -ctv are ignored: this model's cache is always F16");
  return lines;
}

// Null without images. It also tells `options` what the encoder asks of the text model.
std::unique_ptr<VisionModel> read_vision(const ModelFiles& files, const ModelSummary& text,
                                         Device& ruler, VisionOptions& options) {
  constexpr std::array<std::string_view, 8> kFamilies = {
      "gemma3", "gemma4", "llama", "qwen3", "qwen35", "qwen35moe", "qwen3moe", "qwen4exp"};
  if (options.files == nullptr) return nullptr;
  if (text.pooler.task != Task::kGenerate)
    refuse(files.path(), "a model that embeds or ranks takes no images: give --no-mmproj");
  if (std::ranges::count(kFamilies, text.family) == 0)
    refuse(files.path(), "a {} model takes no images: give --no-mmproj", text.family);
  std::unique_ptr<VisionModel> vision = read_vision_model(*options.files, files, options.tokens);
  const VisionShape& shape = vision->shape();
  if (shape.attention != ImageAttention::kCausal)
    options.bidirectional_tokens = shape.max_tile_tokens;
  if (!options.on_cpu) options.reserved_bytes = vision->device_bytes(ruler);
  return vision;
}

std::shared_ptr<DeviceEncoder> load_vision(std::unique_ptr<VisionModel> vision,
                                           std::unique_ptr<Device> device,
                                           const RunnerOptions& options) {
  const auto encoder = std::make_shared<DeviceEncoder>(
      std::move(vision), std::move(device),
      DeviceEncoder::Options{.threads = options.threads, .may_sleep = options.may_sleep});
  if (options.warm_up && is_gpu(encoder->device())) encoder->warm_up();
  return encoder;
}

std::string describe_vision(const DeviceEncoder& encoder) {
  const VisionShape& shape = encoder.shape();
  return fmt::format(
      "vision: {}, {} parameters on {}, at most {} tokens an image; {} of RAM for recent images",
      shape.family, format_count(shape.parameters), encoder.device().name, shape.max_tokens,
      format_bytes(encoder.cache_bytes()));
}

}  // namespace

ModelSummary summarise_model(const ModelFiles& files, const RunnerOptions& options) {
  WeightSet weights(files, options.quantise);
  const ModelShape shape =
      read_family(Settings(files, options.rope, options.pooler), weights)->shape();
  const CacheBytes bytes = cache_bytes(shape, options.cache_types());
  return {.family = shape.family,
          .layers = shape.layer_count(),
          .hidden_size = shape.hidden_size,
          .attention = shape.attention,
          .vocab = shape.vocab,
          .context = shape.context,
          .pooler = shape.pooler,
          .parameters = weights.parameters(),
          .weight_bytes = weights.bytes(),
          .cache_bytes_per_token = bytes.page / kPageTokens,
          .window_bytes = bytes.window_page * pages_in_window(shape.window()),
          .state_bytes = bytes.state};
}

void check_settings(const ModelFiles& files, const RopeFlags& rope) try {
  summarise_model(files, {.rope = rope});
} catch (const NotDownloaded&) {
  return;
}

LoadedModel load_model(const ModelFiles& files, const RunnerOptions& options) {
  return load_model(files, {}, options);
}

LoadedModel load_model(const ModelFiles& files, std::vector<std::unique_ptr<Device>> devices,
                       const RunnerOptions& options) try {
  LoadedModel model{.summary = summarise_model(files, options)};
  DevicePool pool(std::move(devices), options);
  Device& ruler = pool.first();
  RunnerOptions planned = pool.options();
  std::unique_ptr<VisionModel> vision = read_vision(files, model.summary, ruler, planned.vision);
  const Outline outline = outline_model(files, planned, ruler, pool.machine());
  devices = pool.take(outline.placement);
  for (const auto& device : devices) model.devices.push_back(device->info());
  RunnerOptions settled = options;
  settled.speculation = outline.speculation;
  settled.unified_memory = std::ranges::any_of(model.devices, &DeviceInfo::shares_host_memory);
  // The encoder comes first, so that the KV cache is sized by what it leaves.
  std::shared_ptr<DeviceEncoder> encoder;
  if (vision) {
    model.images_on_cpu = outline.encoder_on_cpu;
    const std::string name = model.images_on_cpu ? "cpu" : model.devices.front().name;
    model.images = encoder = load_vision(std::move(vision), pool.open(name), options);
    settled.vision.bidirectional_tokens = planned.vision.bidirectional_tokens;
  }
  const auto adopt = [&](auto runner) {
    LoadReport report = runner->report();
    model.runner = std::move(runner);
    return report;
  };
  const Placement& placement = outline.placement;
  const LoadReport report =
      placement.splits_tensors()
          ? adopt(std::make_unique<ParallelRunner>(files, std::move(devices), placement, settled))
          : adopt(std::make_unique<DeviceRunner>(files, std::move(devices), placement, settled));
  if (options.warm_up && std::ranges::any_of(report.memory, &MemoryBudget::gpu))
    warm_up(*model.runner, placement.is_all_in_vram());
  model.sleeper = encoder ? encoder->sleep_with(report.sleeper) : report.sleeper;
  model.description = describe(model, report, outline.placed, options);
  if (encoder) model.description.push_back(describe_vision(*encoder));
  if (!outline.speculating.empty())
    model.description.push_back("speculation: " + outline.speculating);
  return model;
} catch (const std::runtime_error&) {
  files.require_unchanged();  // If the file has changed, that is the cause to report.
  throw;
}

std::vector<std::string> preview_placement(const ModelFiles& files, const RunnerOptions& options,
                                           const std::vector<size_t>& gpu_memory,
                                           std::optional<size_t> host_memory) {
  const std::unique_ptr<Device> cpu = open_device("cpu", {.threads = 1});
  std::map<std::string, size_t> memory = {{"cpu", host_memory.value_or(cpu->free_memory())}};
  Machine machine{.free_memory = [&](const std::string& name) { return memory.at(name); },
                  .speed = [](const std::string& name) { return is_gpu(name) ? kGpuOverCpu : 1; }};
  for (size_t i = 0; i < gpu_memory.size(); ++i)
    memory[machine.devices.emplace_back(fmt::format("gpu:{}", i))] = gpu_memory[i];
  machine.devices.emplace_back("cpu");
  put_main_gpu_first(machine.devices, options);

  RunnerOptions planned = options;
  read_vision(files, summarise_model(files, options), *cpu, planned.vision);
  const Outline outline = outline_model(files, planned, *cpu, machine);
  std::vector<std::string> lines = outline.placed;
  lines.push_back(describe_limits(outline.limits));
  return lines;
}

}  // namespace tessera
