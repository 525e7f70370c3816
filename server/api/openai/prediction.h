// OpenAI's predicted outputs: a text that the reply may resemble, to look up drafts in.
#pragma once

#include "server/api/generation.h"
#include "server/api/json.h"

namespace tessera::openai {

void read_prediction(const Field& prediction, const ServedModel& model, GenerationRequest& request);

}  // namespace tessera::openai
