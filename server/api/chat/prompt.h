// A conversation's way through the model's chat template.
#pragma once

#include <span>
#include <vector>

#include "server/api/chat/conversation.h"

namespace tessera {

struct Prompt {
  MarkedText text;
  ReplyStart start;
  bool continued = false;      // It ends within the client's own reasoning.
  std::vector<size_t> images;  // Which of the conversation's each marker stands for.
};

// Throws ApiError.
Prompt write_prompt(const Conversation& conversation, const ServedModel& model);

// How many of the first `tokens` of a conversation's prompt come before its first user's message:
// the system prompt and the tools, which other conversations may share. 0 after the first turn.
int count_preamble(const Conversation& conversation, const ServedModel& model,
                   std::span<const Token> tokens);

}  // namespace tessera
