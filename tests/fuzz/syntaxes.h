// Every family's way to write a reply.
#pragma once

#include "text/reply/syntax.h"

namespace tessera::fuzz {

inline constexpr ReplySyntax kSyntaxes[] = {
    {"<think>", "</think>", &kQwenJsonCalls},
    {"<think>", "</think>", &kQwenXmlCalls},
    {"", "", &kLlamaCalls},
    {"<|channel>thought", "<channel|>", &kGemmaCalls},
    {"<think>", "</think>", &kDsmlCalls},
};

}  // namespace tessera::fuzz
