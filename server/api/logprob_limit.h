// Bounds the memory of a reply that is held whole with its logprobs.
#pragma once

#include "scheduler/request.h"
#include "server/served_model.h"

namespace tessera {

// Throws ApiError if the client's max_tokens may exceed the limit. Without one, each choice gets
// its share of the limit as max_tokens.
void limit_logprobs(Request& work, const ServedModel& model);

}  // namespace tessera
