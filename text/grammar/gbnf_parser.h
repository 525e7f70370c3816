// The syntax of GBNF.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/char_set.h"

namespace tessera::grammar {

struct Expression {
  enum class Kind : uint8_t { kText, kSet, kToken, kRule, kSequence, kChoice, kRepeat };

  Kind kind = Kind::kSequence;
  std::string text;  // Or a rule's name, or a token as it is written: <think> or <[7]>.
  CharSet set;
  std::vector<Expression> parts;
  int min = 0, max = 0;  // Of a repeat.
};

using Productions = std::map<std::string, Expression>;

// A later definition of a name replaces an earlier one, as in llama.cpp. Throws GrammarError.
Productions parse_gbnf(std::string_view source);

}  // namespace tessera::grammar
