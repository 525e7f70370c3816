// OpenAI's /v1/chat/completions: the reply.
#pragma once

#include <memory>

#include "server/api/openai/openai.h"

namespace tessera {

// `alternatives` is the number of top logprobs for each token, or -1 for no logprobs.
std::unique_ptr<openai::Writer> make_chat_writer(const Field& body, const ServedModel& model,
                                                 int alternatives);

}  // namespace tessera
