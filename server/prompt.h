// A conversation's way through the model's chat template.
#pragma once

#include "server/conversation.h"

namespace tessera {

struct Prompt {
  MarkedText text;
  ReplyStart start;
};

Prompt write_prompt(const Conversation& conversation,
                    const ServedModel& model);  // Throws ApiError.

}  // namespace tessera
