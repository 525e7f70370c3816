// The values of the keyword `format`.
#pragma once

#include <string_view>

#include "text/grammar/automaton.h"

namespace tessera::grammar {

// The strings of that format, less some rare spellings. Null for an unknown format, which any
// string meets.
const Automaton* format_strings(std::string_view format);

}  // namespace tessera::grammar
