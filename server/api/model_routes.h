// The routes that describe the model or use its tokenizer. Each returns a JSON body.
#pragma once

#include <string>

#include "server/api/json.h"
#include "server/served_model.h"

namespace tessera {

std::string describe_model(const ServedModel& model);
std::string list_models(const ServedModel& model);
std::string describe_properties(const ServedModel& model);  // llama-server's /props.
std::string describe_slots(const ServedModel& model);       // Its /slots, with no request's text.
std::string describe_status(const ServedModel& model);      // Numbers only: no request's text.

// These take a request's body, in llama-server's shapes, and throw ApiError.
std::string tokenize(const Field& body, const ServedModel& model);
std::string detokenize(const Field& body, const ServedModel& model);

}  // namespace tessera
