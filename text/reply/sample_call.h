// Finds a template's syntax by having it print a call.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "text/reply/syntax.h"

namespace tessera {

class ChatTemplate;

// The calls are those that read back what the template prints, and null if none does. Only for a
// template that prints no call are they guessed from `source`.
ReplySyntax find_syntax(const ChatTemplate& chat_template, std::string_view source);

// Whether it prints calls, but does not say which tools there are, as DeepSeek-R1's.
bool omits_tools(const ChatTemplate& chat_template);

// What a system message has to say in its place. `syntax` takes its arguments as JSON.
std::string describe_tools(const nlohmann::ordered_json& tools, const CallSyntax& syntax);

}  // namespace tessera
