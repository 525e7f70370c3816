#include "cli/flags/offload_flags.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <regex>
#include <set>
#include <string>
#include <vector>

#include "cli/flags/flags.h"

namespace tessera::cli {
namespace {

// llama.cpp's users write 99 or more for every layer, and -1 leaves the choice open.
std::optional<int> gpu_layers(const std::string& value) {
  constexpr int kAll = std::numeric_limits<int>::max();
  if (value == "all") return kAll;
  if (value == "auto" || value == "-1") return std::nullopt;
  int layers = 0;
  if (!CLI::detail::lexical_cast(value, layers))
    throw CLI::ValidationError("--n-gpu-layers", "it takes a number, all or auto");
  return layers < 0 || layers >= 99 ? kAll : layers;
}

[[noreturn]] void refuse_override(const std::string& rule, const std::string& fault) {
  throw CLI::ValidationError("--override-tensor", fmt::format("{} {}", quote(rule), fault));
}

// The layers whose experts `rules` such as "exps=CPU" put on the host. The first rule that matches
// a tensor's name decides, and a layer's experts stay together.
std::set<int> overridden_experts(const std::vector<std::string>& rules) {
  constexpr int kMaxLayers = 256;
  constexpr size_t kMaxRuleBytes = 4096;  // std::regex recurses on its pattern.
  std::map<std::string, int> undecided;
  for (int layer = 0; layer < kMaxLayers; ++layer)
    for (const char* part : {"gate", "up", "down", "gate_up"})
      undecided[fmt::format("blk.{}.ffn_{}_exps.weight", layer, part)] = layer;
  const std::map<std::string, int> all = undecided;

  std::set<int> layers;
  for (const std::string& rule : rules) {
    const size_t equals = rule.rfind('=');
    if (equals == std::string::npos || rule.size() > kMaxRuleBytes)
      refuse_override(rule, "is not a short PATTERN=DEVICE");
    std::regex pattern;
    try {
      pattern = rule.substr(0, equals);
    } catch (const std::regex_error& error) {
      refuse_override(rule, fmt::format("has no valid pattern: {}", error.what()));
    }
    const auto matches = [&](const auto& tensor) {
      return std::regex_search(tensor.first, pattern);
    };
    const std::string device =
        CLI::detail::to_lower(CLI::detail::trim_copy(rule.substr(equals + 1)));
    const bool on_host = device == "cpu" || device.ends_with("_host");
    if (!on_host && device != "cuda0" && device != "rocm0")
      refuse_override(rule,
                      "names neither the CPU nor the first GPU; -ts shares a model among GPUs");
    if (on_host && std::ranges::none_of(all, matches))
      refuse_override(rule, "matches no experts; leave it out, and tessera offloads what it must");
    std::erase_if(undecided, [&](const auto& tensor) {
      if (on_host && matches(tensor)) layers.insert(tensor.second);
      return matches(tensor);
    });
  }
  return layers;
}

}  // namespace

void add_offload_flags(CLI::App& command, RunnerOptions& runner) {
  add_parsed(command, "--n-gpu-layers", "N", "Layers in VRAM, or all. The others are offloaded",
             [&runner](const std::string& value) { runner.gpu_layers = gpu_layers(value); });
  add(command, "--n-cpu-moe", runner.cpu_expert_layers, "N",
      "First layers whose experts are offloaded")
      ->check(between(0, std::numeric_limits<int>::max()));
  with_variable(command.add_flag_callback(
      "--cpu-moe", [&runner] { runner.cpu_expert_layers = std::numeric_limits<int>::max(); },
      "Offload all experts"));
  with_variable(command.add_option_function<std::vector<std::string>>(
                    "--override-tensor",
                    [&runner](const std::vector<std::string>& rules) {
                      runner.overridden_experts = overridden_experts(rules);
                    },
                    "Offload the experts whose names match"))
      ->type_name("PATTERN=CPU,...")
      ->delimiter(',')
      ->allow_extra_args(false);
  with_variable(command.add_option_function<std::string>(
                    "--fit", [&runner](const std::string& value) { runner.fit = value != "off"; },
                    "Whether to offload what does not fit. Default: on"))
      ->expected(0, 1)
      ->default_str("on")
      ->type_name("[on|off]")
      ->take_last()
      ->transform(CLI::IsMember({"on", "off"}, CLI::ignore_case));
  add_parsed(command, "--fit-target", "MiB", "VRAM to leave free. Default: 1024, or 0 with a cap",
             [&runner](const std::string& list) {
               runner.fit_target_mib = static_cast<int>(std::ranges::max(
                   numbers(list, {0, kMaxTokens}, "--fit-target", "MiB, such as 1024")));
             });
  add(command, "--fit-ctx", runner.fit_tokens, "N",
      "The shortest KV cache for which nothing is offloaded. Default: 4096")
      ->check(between(1, kMaxTokens));
}

void add_vram_cap_flags(CLI::App& command, RunnerOptions& runner) {
  add_parsed(
      command, "--gpu-memory", "GIB,...", "The most VRAM to take on each card",
      [&runner](const std::string& list) {
        runner.gpu_memory.clear();
        for (const double gib : numbers(list, {0.01, 1e6}, "--gpu-memory", "GiB, such as 11"))
          runner.gpu_memory.push_back(static_cast<size_t>(gib * (1 << 30)));
      });
  add(command, "--gpu-memory-utilization", runner.gpu_memory_share, "SHARE",
      "The same, as a share of each card's memory")
      ->check(within({0.001, 1}));
}

}  // namespace tessera::cli
