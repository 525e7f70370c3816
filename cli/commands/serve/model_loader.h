// The ModelLoader of `serve`: from a model's flags to its tokenizer, weights and engine.
#pragma once

#include "cli/commands/commands.h"
#include "server/model_registry.h"

namespace tessera::cli {

// Clients of llama-server read its build from the start, to know which fields they may send.
inline constexpr const char* kFingerprint = "b10470-tessera-" TESSERA_VERSION;

ListedModel list_model(ServeOptions options);

}  // namespace tessera::cli
