// Anthropic's /v1/messages.
#pragma once

#include <string>

#include "server/dialect.h"

namespace tessera::anthropic {

// Both throw ApiError.
Job read_message(const Field& body, const ServedModel& model);
std::string count_tokens(const Field& body, const ServedModel& model);

std::string error_body(const ApiError& error);

}  // namespace tessera::anthropic
