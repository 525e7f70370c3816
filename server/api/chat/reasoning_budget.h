// Thinking budgets: once its reasoning has used up the budget, a model is made to close it.
#pragma once

#include "server/api/generation.h"
#include "server/api/json.h"

namespace tessera {

// The field that holds the request's budget, under any server's name for it. It may be absent,
// and is if it says -1: as in llama-server, that asks for the server's budget.
Field find_reasoning_budget(const Field& body);

// Adds the request's or the server's budget to `request`, which has its format and any other
// constraint by now. Throws ApiError.
void limit_reasoning(const Field& body, const RequestDefaults& usual, const Tokenizer& tokenizer,
                     GenerationRequest& request);

}  // namespace tessera
