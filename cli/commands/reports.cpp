// The subcommands that only describe: a model, and this machine's devices.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "cli/commands/commands.h"
#include "kernels/device/gpu_backend.h"
#include "server/api/json.h"
#include "weights/file.h"

namespace tessera::cli {
namespace {

struct TypeShare {
  std::string_view type;
  int tensors = 0;
  size_t bytes = 0;
};

// Largest first.
std::vector<TypeShare> shares_by_type(const ModelFiles& files) {
  std::vector<TypeShare> shares;
  for (const StoredTensor& tensor : files.tensors()) {
    const std::string_view type = traits_of(tensor.type).name;
    auto share = std::ranges::find(shares, type, &TypeShare::type);
    if (share == shares.end()) share = shares.insert(share, TypeShare{type});
    share->tensors += 1;
    share->bytes += tensor.bytes;
  }
  std::ranges::sort(shares, std::greater{}, &TypeShare::bytes);
  return shares;
}

// It fetches and checks the drafter even with no placement to show, so that `serve` finds it later.
std::vector<std::string> preview(const ModelFiles& files, const InspectOptions& options,
                                 const SpeculationOptions& speculation) {
  const auto bytes = [](double gibibytes) { return static_cast<size_t>(gibibytes * (1 << 30)); };
  std::vector<size_t> gpus(options.gpu_memory.size());
  std::ranges::transform(options.gpu_memory, gpus.begin(), bytes);
  const auto host = options.host_memory ? std::optional(bytes(*options.host_memory)) : std::nullopt;
  RunnerOptions served = options.runner;
  served.speculation = speculation;
  std::vector<std::string> lines;
  const bool wanted = host || !gpus.empty();
  const auto plan = [&](const RunnerOptions& seeing) {
    load_with_drafter(options.speculation, options.model, files, seeing,
                      [&](const RunnerOptions& runner) {
                        if (wanted) lines = preview_placement(files, runner, gpus, host);
                      });
  };
  if (wanted)
    Projector(options.projector, options.model, files).load(served, plan);
  else
    plan(served);
  return lines;
}

std::string describe_task(const Pooler& pooler) {
  constexpr std::array kPoolings = {"mean", "cls", "last"};
  if (pooler.task != Task::kEmbed) return pooler.task == Task::kRank ? "reranking" : "generation";
  return fmt::format("embedding, of {} dimensions, with {} pooling", pooler.size,
                     kPoolings.at(static_cast<size_t>(pooler.pooling)));
}

struct Inspection {
  Inspection(const ModelFiles& model_files, const InspectOptions& options,
             const SpeculationOptions& speculation)
      : files(model_files),
        format(files.format() == FileFormat::kGguf ? "gguf" : "safetensors"),
        summary(summarise_model(files, options.runner)),
        shares(shares_by_type(files)),
        placement(preview(files, options, speculation)) {
    try {
      chat_template = read_chat_template(files, read_tokenizer(files)) ? "yes" : "none";
    } catch (const TemplateError& error) {
      chat_template = fmt::format("unusable: {}", error.what());
    }
  }

  // An encoder's heads are padded for the kernels.
  std::vector<HeadShape> attention() const {
    std::vector<HeadShape> shapes = summary.attention;
    if (summary.pooler.bidirectional) shapes[0].size = summary.hidden_size / shapes[0].heads;
    return shapes;
  }

  const ModelFiles& files;
  std::string_view format;
  ModelSummary summary;
  std::vector<TypeShare> shares;
  std::vector<std::string> placement;
  std::string chat_template;
};

void print_json(const Inspection& model, bool with_tensors) {
  const ModelSummary& summary = model.summary;
  const HeadShape first = model.attention().front();
  Json report = {{"path", model.files.path().string()},
                 {"format", model.format},
                 {"family", summary.family},
                 {"task", describe_task(summary.pooler)},
                 {"parameters", summary.parameters},
                 {"layers", summary.layers},
                 {"width", summary.hidden_size},
                 {"heads", first.heads},
                 {"kv_heads", first.kv_heads},
                 {"head_size", first.size},
                 {"vocab", summary.vocab},
                 {"context", summary.context},
                 {"chat_template", model.chat_template},
                 {"weight_bytes", summary.weight_bytes},
                 {"cache_bytes_per_token", summary.cache_bytes_per_token},
                 {"window_bytes_per_slot", summary.window_bytes},
                 {"state_bytes_per_slot", summary.state_bytes}};
  for (const auto [heads, kv_heads, size, window] : model.attention())
    report["attention"].push_back(
        {{"heads", heads}, {"kv_heads", kv_heads}, {"head_size", size}, {"window", window}});
  for (const TypeShare& share : model.shares)
    report["types"][share.type] = {{"tensors", share.tensors}, {"bytes", share.bytes}};
  if (!model.placement.empty()) report["placement"] = model.placement;
  if (with_tensors)
    for (const StoredTensor& tensor : model.files.tensors())
      report["tensors"].push_back(
          {{"name", tensor.name}, {"type", traits_of(tensor.type).name}, {"shape", tensor.shape}});
  fmt::print("{}\n", dump(report, 2));
}

template <class Value>
void print_fact(std::string_view label, const Value& value) {
  fmt::print("{:<15}{}\n", label, value);
}

void print_text(const Inspection& model, bool with_tensors) {
  const ModelSummary& summary = model.summary;
  print_fact("path", model.files.path().string());
  print_fact("format", model.format);
  print_fact("family", summary.family);
  print_fact("task", describe_task(summary.pooler));
  print_fact("parameters", fmt::group_digits(summary.parameters));
  print_fact("layers", fmt::format("{}, of width {}", summary.layers, summary.hidden_size));
  for (const auto [heads, kv_heads, size, window] : model.attention())
    print_fact("attention",
               fmt::format("{} heads over {} KV heads, of size {}{}", heads, kv_heads, size,
                           window > 0 ? fmt::format(", in a window of {}", window) : ""));
  print_fact("vocabulary", summary.vocab);
  print_fact("context", summary.context);
  print_fact("chat template", model.chat_template);
  if (!summary.pooler.bidirectional)
    print_fact("cache", fmt::format("{} a token, {} for the whole context",
                                    format_bytes(summary.cache_bytes_per_token),
                                    format_bytes(summary.cache_bytes_per_token * summary.context)));
  if (summary.window_bytes > 0)
    print_fact("windows", format_bytes(summary.window_bytes) + " a slot");
  if (summary.state_bytes > 0) print_fact("state", format_bytes(summary.state_bytes) + " a slot");
  print_fact("weights", fmt::format("{}, {:.2f} bits each", format_bytes(summary.weight_bytes),
                                    8.0 * static_cast<double>(summary.weight_bytes) /
                                        static_cast<double>(summary.parameters)));
  for (const TypeShare& share : model.shares)
    fmt::print("  {:<13}{} in {} tensors\n", share.type, format_bytes(share.bytes), share.tensors);
  for (const std::string& line : model.placement) print_fact("placement", line);
  if (!with_tensors) return;
  fmt::print("\n");
  for (const StoredTensor& tensor : model.files.tensors())
    fmt::print("{:<8} {:<18} {}\n", traits_of(tensor.type).name, fmt::format("{}", tensor.shape),
               quote(tensor.name));
}

// A device that cannot be opened is the one that most needs a bug report.
Json describe_device(const std::string& name) {
  try {
    const std::unique_ptr<Device> device = open_device(name);
    const DeviceInfo& info = device->info();
    return {{"name", name},
            {"description", info.description},
            {"kernels", kernel_sets(name)},
            {"default_kernels", info.kernels},
            {"total_memory", info.total_memory},
            {"free_memory", device->free_memory()},
            {"self_check", info.self_test}};
  } catch (const std::runtime_error& error) {
    return {
        {"name", name}, {"description", ""}, {"kernels", Json::array()}, {"error", error.what()}};
  }
}

void print_device(const Json& device) {
  const auto text = [&device](const char* key) { return device[key].get<std::string>(); };
  const auto list = [&device](const char* key) {
    return device[key].get<std::vector<std::string>>();
  };
  fmt::print("\n{}: {}\n", text("name"), text("description"));
  if (device.contains("error")) {
    print_fact("  unusable", text("error"));
    return;
  }
  print_fact("  memory", fmt::format("{} free of {}", format_bytes(device["free_memory"]),
                                     format_bytes(device["total_memory"])));
  print_fact("  kernels", fmt::format("{} (auto is {})", fmt::join(list("kernels"), ", "),
                                      text("default_kernels")));
  for (const std::string& line : list("self_check")) print_fact("  self-test", line);
}

// The ops that most models spend their time in. A CPU does little but decode's GEMMs beside a GPU.
void time_device(const std::string& name) {
  BenchOpsOptions ops{.tokens = {1, 32, 2048}, .groups = {"products", "attention", "experts"}};
  if (name == "cpu") ops = {.tokens = {1}, .groups = {"products"}};
  ops.runner.device = name;
  fmt::print("\n");
  try {
    bench_ops(ops);
  } catch (const std::runtime_error& error) {
    fmt::print("\nThe timing of {} failed: {}\n", name, error.what());
  }
}

}  // namespace

void inspect(const InspectOptions& options) {
  const SpeculationOptions speculation = settle_speculation(options.speculation);
  const ModelFiles files = options.model.open(options.runner.rope);
  (options.json ? print_json : print_text)(Inspection(files, options, speculation),
                                           options.tensors);
}

void devices(const DevicesOptions& options) {
  Json devices = Json::array();
  for (const std::string& name : device_names()) devices.push_back(describe_device(name));
  if (options.json) {
    fmt::print("{}\n", dump(devices, 2));
  } else {
    fmt::print("{}\n", version());
    if (const gpu::Census census = gpu::census(); census.count == 0)
      fmt::print("no GPU: {}\n", census.why_none);
    for (const Json& device : devices) print_device(device);
    for (const Json& device : devices)
      if (options.report && !device.contains("error")) time_device(device["name"]);
  }
  for (const Json& device : devices)
    if (device.contains("error"))
      throw std::runtime_error(fmt::format("cannot open {}: {}", device["name"].get<std::string>(),
                                           device["error"].get<std::string>()));
}

std::string version() {
  const std::string gpu = gpu::backend_name();
  return fmt::format("tessera {} (back ends: cpu{})", TESSERA_VERSION,
                     gpu.empty() ? "" : ", " + gpu);
}

}  // namespace tessera::cli
