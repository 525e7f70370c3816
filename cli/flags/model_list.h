// The models of --models-dir and --models-preset, each with the options of its own.
#pragma once

#include <vector>

#include "cli/commands/commands.h"
#include "cli/flags/translation.h"

namespace tessera::cli {

// `line` comes first, then a model's section, the shared one and the variables. Throws if the
// folder or the file cannot be read. A model with bad settings is listed, with its `fault`.
std::vector<ServeOptions> list_models(const Translation& line, const SeveralModels& several);

}  // namespace tessera::cli
