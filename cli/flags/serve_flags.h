// The command line of `tessera serve`.
#pragma once

#include <CLI/CLI.hpp>

#include "cli/commands/commands.h"

namespace tessera::cli {

void add_serve(CLI::App& app, ServeOptions& options);

}  // namespace tessera::cli
