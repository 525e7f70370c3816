#include "cli/flags/model_flags.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <map>
#include <string>
#include <vector>

#include "cli/flags/flags.h"
#include "cli/flags/offload_flags.h"
#include "runtime/memory/sizing.h"

namespace tessera::cli {
namespace {

template <class Type>
void add_type_flag(CLI::App& command, const char* name, Type& type,
                   const std::vector<TensorType>& choices, const char* help) {
  std::vector<std::string> names;
  names.reserve(choices.size());
  for (const TensorType choice : choices)
    names.push_back(CLI::detail::to_lower(std::string(traits_of(choice).name)));
  const auto choose = [&type, choices, names](const std::string& value) {
    type = choices[std::ranges::find(names, value) - names.begin()];
  };
  with_variable(command.add_option_function<std::string>(name, choose, help))
      ->type_name("TYPE")
      ->take_last()
      ->transform(CLI::IsMember(names, CLI::ignore_case));
}

}  // namespace

// Either flag wins over the other's variable.
void settle_model(ModelSource& model) {
  if (model.hub.name.empty() && !(model.hub.file.empty() && model.hub.revision.empty()))
    throw CLI::ValidationError("--hf-file and --revision need -hf REPO");
  if (model.path.empty() != model.hub.name.empty()) return;
  const auto holds = [](const char* variable, const std::string& value) {
    const char* const given = std::getenv(variable);
    return given != nullptr && expand_tilde(given) == value;
  };
  const bool path_by_variable = holds("TESSERA_MODEL", model.path);
  if (model.path.empty() || path_by_variable == holds("TESSERA_HF_REPO", model.hub.name))
    throw CLI::ValidationError(
        "name one model, with either -m PATH or -hf REPO, or else TESSERA_MODEL or "
        "TESSERA_HF_REPO");
  (path_by_variable ? model.path : model.hub.name).clear();
}

CLI::App& add_command(CLI::App& app, const char* name, const char* help, ModelSource& model,
                      const std::function<void()>& run) {
  CLI::App& command = *app.add_subcommand(name, help);
  add(command, "-m,--model", model.path, "PATH", "A GGUF file or a safetensors folder");
  add(command, "--hf-repo", model.hub.name, "REPO[:QUANT]", "A model on the Hugging Face hub");
  add(command, "--hf-file", model.hub.file, "FILE", "Its GGUF file, in place of QUANT");
  add(command, "--revision", model.hub.revision, "REV", "Its branch, tag or commit. Default: main");
  add(command, "--hf-token", model.hub_token, "TOKEN", "For the hub. Default: HF_TOKEN");
  with_variable(
      command.add_flag("--offline", model.offline, "Use only what is in the hub's cache"));
  command.callback([&command, &model, run] {
    refuse_bad_variables(command);
    settle_model(model);
    run();
  });
  return command;
}

void add_quantize_flag(CLI::App& command, RunnerOptions& runner) {
  add_type_flag(command, "--quantize", runner.quantise, {TensorType::Q8_0, TensorType::Q4_0},
                "Quantise a model of floats as it loads");
}

void add_placement_flags(CLI::App& command, RunnerOptions& runner) {
  static const std::map<std::string, SplitMode> modes = {{"none", SplitMode::kNone},
                                                         {"layer", SplitMode::kLayer},
                                                         {"expert", SplitMode::kExpert},
                                                         {"tensor", SplitMode::kTensor},
                                                         {"row", SplitMode::kTensor}};
  add_parsed(command, "--split-mode", "MODE", "How devices share the model",
             [&runner](const std::string& mode) { runner.split = modes.at(mode); })
      ->check(CLI::IsMember(modes));
  add_parsed(command, "--tensor-split", "N,...", "Their shares. Default: by speed and free memory",
             [&runner](const std::string& list) {
               runner.shares = numbers(list, {0, 1e12}, "--tensor-split", "shares such as 3,1");
             });
  add_parsed(command, "--tensor-parallel-size", "N", "-sm tensor, over so many GPUs",
             [&runner](const std::string& count) {
               runner.tensor_parallel = std::stoi(count);
               if (runner.tensor_parallel > 1) runner.split = SplitMode::kTensor;
             })
      ->check(between(1, kMaxRanks));
  add(command, "--main-gpu", runner.main_gpu, "N", "The GPU to try first, counting from 0")
      ->check(between(0, 1024));
  add_offload_flags(command, runner);
  add(command, "--routing-counts", runner.routing_counts, "PATH",
      "A GGUF from llama-imatrix: the first device gets the most used experts");
}

void add_cache_flags(CLI::App& command, RunnerOptions& runner) {
  const std::vector cache_types = {TensorType::F16, TensorType::BF16, TensorType::Q8_0,
                                   TensorType::Q4_0};
  add_type_flag(command, "--cache-type-k", runner.key_type, cache_types,
                "Of the cache's keys. Default: f16");
  add_type_flag(command, "--cache-type-v", runner.value_type, cache_types,
                "Of the cache's values. Default: f16");
}

void add_device_flags(CLI::App& command, RunnerOptions& runner) {
  add(command, "--device", runner.device, "NAME,...",
      "cpu, cuda:0, ..., or several. Default: the first GPU, or all if need be");
  add(command, "--kernels", runner.kernels, "NAME",
      "auto, a set that `tessera devices` lists, or invariant")
      ->transform([&runner](const std::string& value) {
        runner.prompts_reuse_replies = value != "invariant";
        return runner.prompts_reuse_replies ? value : "auto";
      });
  add(command, "-t,--threads", runner.threads, "N", "CPU threads. Default: one for each core")
      ->transform([](const std::string& value) { return value == "-1" ? "0" : value; })
      ->check(between(0, 1024));
  add_cache_flags(command, runner);
  add_placement_flags(command, runner);
  add_vram_cap_flags(command, runner);
  with_variable(command.add_flag("--no-peer-copy", runner.staged_copies,
                                 "Two GPUs exchange data through the host's memory"));
  with_variable(command.add_option("--flash-attn", "Always on"))
      ->expected(0, 1)
      ->type_name("[on]")
      ->take_last()
      ->check([](const std::string& given) {
        const std::string value = CLI::detail::to_lower(given);
        const bool on = value == "on" || value == "auto" || value == "1" || value == "true";
        return on || value.empty() ? "" : "flash attention is always on";
      });
}

void add_rope_flags(CLI::App& command, RopeFlags& rope) {
  add(command, "--rope-scaling", rope.type, "TYPE", "In place of the model's, for a longer context")
      ->transform(CLI::IsMember({"none", "linear", "yarn"}, CLI::ignore_case));
  add(command, "--rope-scale", rope.factor, "N", "By how many times it stretches the context")
      ->check(within({1, 1024}));
  add(command, "--yarn-orig-ctx", rope.original_context, "N",
      "The context that YaRN stretches. Default: the model's")
      ->check(between(0, kMaxTokens));
}

void add_step_flag(CLI::App& command, RunnerOptions& runner) {
  add(command, "--ubatch-size", runner.step_tokens, "N", "Most tokens in one forward pass")
      ->check(between(1, kMaxStepTokens));
}

void add_pool_flags(CLI::App& command, RunnerOptions& runner) {
  add(command, "-c,--ctx-size", runner.pool_tokens, "N",
      "Tokens in the pool that all slots share. Default: sized to free memory")
      ->check(between(0, std::numeric_limits<int>::max()));
  add(command, "--parallel", runner.slots, "N", "Slots: sequences that run at once")
      ->transform([](const std::string& value) { return value == "-1" ? "0" : value; })
      ->check(between(0, 1024));
  add(command, "--ctx-checkpoints", runner.checkpoints_per_slot, "N",
      "Most checkpoints of windows and state for each slot. Default: 8")
      ->check(between(0, kMaxTokens));
  add(command, "--checkpoint-memory", runner.checkpoint_mib, "MiB",
      "Device memory for all checkpoints. Default: a share of what is free")
      ->check(between(1, kMaxTokens));
}

}  // namespace tessera::cli
