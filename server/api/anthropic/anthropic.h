// Anthropic's /v1/messages.
#pragma once

#include <memory>
#include <string>

#include "server/api/dialect.h"

namespace tessera::anthropic {

// Both throw ApiError.
Job read_message(const Field& body, const ServedModel& model);
std::string count_tokens(const Field& body, const ServedModel& model);

std::unique_ptr<ReplyWriter> make_writer(const ServedModel& model);
std::string error_body(const ApiError& error);

}  // namespace tessera::anthropic
