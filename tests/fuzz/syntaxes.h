// A syntax for each of the parser's readers.
#pragma once

#include "text/reply/harmony.h"
#include "text/reply/syntaxes.h"

namespace tessera::fuzz {

inline constexpr ReplySyntax kSyntaxes[] = {
    {"<think>", "</think>", &kQwenJsonCalls},
    {"<think>", "</think>", &kQwenXmlCalls},
    {"", "", &kLlamaCalls},
    {"<|channel>thought", "<channel|>", &kGemmaCalls},
    {"<think>", "</think>", &kDsmlCalls},
    harmony::kSyntax,
    {"<think>", "</think>", &kLfm2Calls},
    {"<think>", "</think>", &kMiniCpmCalls},
};

}  // namespace tessera::fuzz
