// Automata from patterns and from plain strings.
#pragma once

#include <string_view>
#include <vector>

#include "text/grammar/automaton.h"

namespace tessera::grammar {

// The strings that have a match of `pattern` somewhere. Look-ahead may only follow a leading ^.
Automaton matching(std::string_view pattern, Budget& budget);

Automaton containing(std::string_view text, Budget& budget);
Automaton exactly(const std::vector<std::string_view>& texts, Budget& budget);

}  // namespace tessera::grammar
