// The flags of `tessera serve` that stand in for fields which a request leaves out.
#pragma once

#include <CLI/CLI.hpp>

#include "cli/commands/serve/request_defaults.h"

namespace tessera::cli {

void add_default_flags(CLI::App& command, DefaultFlags& flags);

}  // namespace tessera::cli
