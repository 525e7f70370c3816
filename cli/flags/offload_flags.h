// The flags that say how much VRAM tessera takes, and which weights stay in the host's memory.
#pragma once

#include <CLI/CLI.hpp>

#include "runtime/load.h"

namespace tessera::cli {

void add_offload_flags(CLI::App& command, RunnerOptions& runner);
void add_vram_cap_flags(CLI::App& command, RunnerOptions& runner);

}  // namespace tessera::cli
