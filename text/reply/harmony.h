// OpenAI's harmony format, in which gpt-oss writes. A reply is a series of messages:
//
//   reply  = header BODY (<|end|> <|start|>assistant header BODY)*
//   header = [to=RECIPIENT] <|channel|>CHANNEL [to=RECIPIENT] [[<|constrain|>]TYPE] <|message|>
//
// A message with a recipient is a call. Any other is reasoning in the channel "analysis", and text
// in "commentary" and "final". <|call|> and <|return|> end the reply, but <|end|> does not.
#pragma once

#include <string_view>

#include "text/reply/syntax.h"

namespace tessera::harmony {

inline constexpr std::string_view kStart = "<|start|>";
inline constexpr std::string_view kChannel = "<|channel|>";
inline constexpr std::string_view kConstrain = "<|constrain|>";
inline constexpr std::string_view kMessage = "<|message|>";
inline constexpr std::string_view kEnd = "<|end|>";

inline constexpr std::string_view kNextMessage = "<|start|>assistant";
inline constexpr std::string_view kFinalHeader = "<|channel|>final<|message|>";
inline constexpr std::string_view kNamespace = "functions.";  // Of a request's tools.

// The header has the name, so a call is only its arguments.
inline constexpr CallSyntax kCalls{};

inline constexpr ReplySyntax kSyntax{.reasoning_open = "<|channel|>analysis<|message|>",
                                     .reasoning_close = kEnd,
                                     .calls = &kCalls,
                                     .harmony = true};

}  // namespace tessera::harmony
