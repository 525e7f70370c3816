// A conversation's way through the model's chat template.
#pragma once

#include "server/api/chat/conversation.h"

namespace tessera {

struct Prompt {
  MarkedText text;
  ReplyStart start;
  bool continued = false;  // It ends within the client's own reasoning.
};

// Throws ApiError.
Prompt write_prompt(const Conversation& conversation, const ServedModel& model);

}  // namespace tessera
