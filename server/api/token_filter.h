// vLLM's `allowed_token_ids`, `bad_words` and `min_tokens`.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "scheduler/constraints/constraint.h"
#include "server/api/json.h"
#include "server/served_model.h"

namespace tessera {

// Null if the request has neither field. Throws ApiError.
std::shared_ptr<const Constraint> read_token_filter(const Field& body, const ServedModel& model);

// Bans the request's stop tokens until a reply has `count`, unless its constraint allows no other.
void require_min_tokens(Request& work, int count);

// The tokens of a short text, in which no spelling is a control token. Refuses `source` if they are
// more than kMaxPhraseTokens.
std::vector<Token> encode_phrase(const Field& source, std::string_view text,
                                 const Tokenizer& tokenizer);

}  // namespace tessera
