// Rewrites a conversation that a chat template cannot take. A client resends its history, so one
// refusal would end the conversation for good.
#pragma once

#include <span>

#include "server/api/json.h"

namespace tessera {

// Joins the system messages at the start, and gives the later ones to the user.
Json with_one_system_message(const Json& messages);

// For a template that raises. They are applied one on top of another, the mildest first, until it
// no longer does.
using HistoryRepair = Json (*)(Json messages);
std::span<const HistoryRepair> history_repairs();

}  // namespace tessera
