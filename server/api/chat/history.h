// Rewrites a conversation that a chat template cannot take. A client resends its history, so one
// refusal would end the conversation for good.
#pragma once

#include <functional>

#include "server/api/json.h"

namespace tessera {

// Offers `accept` one rewriting of the messages after another, the mildest first, until it returns
// true. False if it never does.
bool offer_repairs(const Json& messages, const std::function<bool(const Json&)>& accept);

// The last resort: one message of the user's that quotes them all.
Json as_one_message(const Json& messages);

}  // namespace tessera
