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

struct Omissions {
  bool tools = false;        // It prints calls, but not which tools there are, as DeepSeek-R1's.
  bool calls = false;        // It prints a message's text alone, as LFM2's.
  bool later_calls = false;  // It prints a message's first call alone, as gpt-oss's.
};

// What a template leaves out of the prompt without raising.
Omissions find_omissions(const ChatTemplate& chat_template);

// What a system message has to say in place of the tools. `syntax` takes its arguments as JSON.
std::string describe_tools(const nlohmann::ordered_json& tools, const CallSyntax& syntax);

}  // namespace tessera
