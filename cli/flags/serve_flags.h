// The command line of `tessera serve`.
#pragma once

#include <CLI/CLI.hpp>

#include "cli/commands/commands.h"
#include "cli/flags/translation.h"

namespace tessera::cli {

// All that is wrong with a command line.
struct FlagFaults : std::exception {
  explicit FlagFaults(std::vector<std::string> faults) : lines(std::move(faults)) {}

  std::vector<std::string> lines;
};

void add_vision_flags(CLI::App& command, ProjectorFlags& projector, VisionOptions& vision);
CLI::App& add_serve(CLI::App& app, ServeOptions& options);  // Parsing it starts nothing.
OwnFlags serve_flags();
// Adds the variables to `line`. Throws FlagFaults.
ServeOptions read_serve_options(Translation line);
ServeOptions read_model_options(Translation line);  // The same for one of several models.

}  // namespace tessera::cli
