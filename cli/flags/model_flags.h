// The flags that subcommands share: which model, on which devices, with how large a KV cache.
#pragma once

#include <CLI/CLI.hpp>
#include <functional>

#include "cli/model.h"
#include "runtime/load.h"

namespace tessera::cli {

void settle_model(ModelSource& model);  // Throws unless the flags name exactly one.

// A subcommand that takes one model.
CLI::App& add_command(CLI::App& app, const char* name, const char* help, ModelSource& model,
                      const std::function<void()>& run);

void add_device_flags(CLI::App& command, RunnerOptions& runner);  // Includes the next two groups.
void add_cache_flags(CLI::App& command, RunnerOptions& runner);
void add_placement_flags(CLI::App& command, RunnerOptions& runner);
void add_quantize_flag(CLI::App& command, RunnerOptions& runner);
void add_rope_flags(CLI::App& command, RopeFlags& rope);
void add_step_flag(CLI::App& command, RunnerOptions& runner);
void add_pool_flags(CLI::App& command, RunnerOptions& runner);

}  // namespace tessera::cli
