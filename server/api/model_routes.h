// The routes that describe the model or use its tokenizer. Each returns a JSON body.
#pragma once

#include <string>

#include "server/api/json.h"
#include "server/model_registry.h"

namespace tessera {

std::string describe_model(const ModelRegistry& registry, const std::string& name);
std::string list_models(const ModelRegistry& registry);
std::string describe_status(const ModelStatus& status);  // Numbers only: no request's text.
// llama-server's /props, of a model and of a server with several, and its /slots.
std::string describe_properties(const ServedModel& model, bool sleeping);
std::string describe_router(const RegistryOptions& options);
std::string describe_slots(const ServedModel& model);  // With no request's text.

// These take a request's body, in llama-server's shapes, and throw ApiError.
std::string tokenize(const Field& body, const ServedModel& model);
std::string detokenize(const Field& body, const ServedModel& model);

}  // namespace tessera
