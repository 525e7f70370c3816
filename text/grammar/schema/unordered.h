// Lists whose members come in any order, each at most once: a call's arguments, and the items of an
// array with uniqueItems.
#pragma once

#include <vector>

#include "text/grammar/rules.h"
#include "text/grammar/schema/notation.h"

namespace tessera::grammar {

// From `min` to `max` of the members, with all that are required. The rules are linear in the size
// of the members, because the matcher keeps track of those that are written.
RuleId unordered(Rules& rules, const std::vector<Member>& members, int min, int max,
                 const Brackets& brackets);

}  // namespace tessera::grammar
