// Checks a guess at a template's syntax for calls, by having it print one.
#pragma once

#include "text/reply/syntax.h"

namespace tessera {

class ChatTemplate;

// `guess` or its sibling, whichever reads back the call that the template prints, and null if
// neither does. A template that prints no call cannot refute the guess.
const CallSyntax* confirm_calls(const CallSyntax* guess, const ChatTemplate& chat_template);

}  // namespace tessera
