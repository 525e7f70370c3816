// The flags of speculative decoding.
#pragma once

#include <CLI/CLI.hpp>

#include "cli/speculation.h"

namespace tessera::cli {

void add_speculation_flags(CLI::App& command, SpeculationFlags& flags);

}  // namespace tessera::cli
