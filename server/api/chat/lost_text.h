// Finds out whether a chat template has left a message out of the prompt. Many do so in silence,
// with a role that they lack or a message in a place that they do not expect.
//
// The assistant's reasoning, and its words beside a call, do not count: a model's format may have
// no place for them.
#pragma once

#include <string_view>

#include "server/api/json.h"
#include "text/marked_text.h"

namespace tessera {

// A quick check, which spares an ordinary history a second render. False means only "not sure".
bool plainly_shows_all(const MarkedText& prompt, const Json& messages);

// The exact check: render the messages with a label in place of each text, and look for the labels.
Json with_labels(Json messages);
bool shows_all_labels(std::string_view prompt, const Json& messages);

}  // namespace tessera
