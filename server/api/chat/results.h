// Which call each result of a tool answers. Gemma 4's template shows a result only if it directly
// follows its call.
#pragma once

#include "server/api/json.h"

namespace tessera {

bool results_follow_calls(const Json& messages);

// Makes that so. A result moves up to its call, unless the assistant has spoken since: then the
// call is repeated. One with an unknown id answers the first call that has no result, or else gets
// a call of its own.
Json pair_results_with_calls(Json messages);

}  // namespace tessera
