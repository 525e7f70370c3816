// llama.cpp's grammar notation, GBNF.
#pragma once

#include <string_view>

#include "text/grammar/speller.h"
#include "text/tokenizer/tokenizer.h"

namespace tessera::grammar {

// The rule `root` of `source`, which is UTF-8. Throws GrammarError, with a line's number if one is
// at fault.
RuleId compile_gbnf(std::string_view source, const Tokenizer& tokenizer, Speller& speller);

}  // namespace tessera::grammar
