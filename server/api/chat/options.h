// Options that the dialects spell differently, or that only some of them have. Every route takes
// every spelling or refuses it, so that none gets a 200 and does nothing.
#pragma once

#include "server/api/chat/conversation.h"
#include "server/api/common_fields.h"

namespace tessera {

// Adds the token limit and `stop_sequences` to what read_common_fields() gave.
void read_limits(const Field& body, const ServedModel& model, GenerationRequest& request,
                 int default_max_tokens = kNoTokenLimit);

// Thinking, the answer's format and parallel calls. `conversation` has its tools by now.
void read_options(Conversation& conversation);
// Makes the assistant's last message the prefill if the request says so, or says nothing and
// `by_default` is true.
void read_continuation(Conversation& conversation, bool by_default);

// For a route whose reply has no place for them.
void refuse_logprobs(const Field& body);

}  // namespace tessera
