// The regular expressions of JSON Schema, which are JavaScript's.
#pragma once

#include <climits>
#include <cstdint>
#include <string_view>
#include <vector>

#include "text/grammar/budget.h"
#include "text/grammar/char_set.h"

namespace tessera::grammar {

struct Regex {
  enum class Kind : uint8_t { kSet, kSequence, kChoice, kRepeat, kBegin, kEnd, kAhead, kNotAhead };
  static constexpr int kForever = INT_MAX;

  Kind kind = Kind::kSequence;
  std::vector<Regex> parts;
  CharSet set;
  int min = 0, max = 0;  // Of a repeat.
};

// Refuses bad syntax, and back-references, look-behind, word boundaries, flags and \p.
Regex parse_regex(std::string_view pattern, Budget& budget);

}  // namespace tessera::grammar
