// The keys of `tessera serve`: from its flags, and from the variables of llama-server and vLLM.
#pragma once

#include <string>
#include <vector>

#include "cli/commands/commands.h"

namespace tessera::cli {

struct GatheredKeys {
  std::vector<std::string> keys;
  std::vector<std::string> sources;  // The flags and variables that gave them.
};

// Throws if a source is set but gives no key, as when a secret has gone missing.
GatheredKeys gather_api_keys(const ServeOptions& options);

}  // namespace tessera::cli
