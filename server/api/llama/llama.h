// llama-server's own routes. They throw ApiError.
#pragma once

#include <memory>
#include <string>

#include "server/api/dialect.h"

namespace tessera::llama {

Job read_completion(const Field& body, const ServedModel& model);  // /completion
Job read_infill(const Field& body, const ServedModel& model);      // /infill

// `request` is complete by now.
std::unique_ptr<ReplyWriter> make_writer(const Field& body, const GenerationRequest& request,
                                         const ServedModel& model);

}  // namespace tessera::llama
