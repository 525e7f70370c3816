// Turns sets of strings and a model's markup into rules.
#pragma once

#include <cstdint>
#include <map>
#include <string_view>
#include <utility>
#include <vector>

#include "text/grammar/automaton.h"
#include "text/grammar/rules.h"

namespace tessera::grammar {

enum class Escapes : uint8_t { kNone, kJson };

struct ControlToken {
  Token id;
  std::string_view spelling;
};

class Speller {
 public:
  Speller(Rules& rules, std::vector<ControlToken> tags) : rules_(rules), tags_(std::move(tags)) {}

  Rules& rules() { return rules_; }

  // `text`, with the control tokens for the tags that it spells.
  RuleId markup(std::string_view text);

  // The strings of the set that have at most `max_length` characters, in UTF-8.
  RuleId strings(const Automaton& set, Escapes escapes, int max_length = kUnlimited);
  RuleId character(const CharSet& set, Escapes escapes);

 private:
  RuleId utf8(const CharSet& set);
  RuleId json_escape(const CharSet& set);
  RuleId hexadecimal(Range codes);

  Rules& rules_;
  std::vector<ControlToken> tags_;
  std::map<std::pair<Escapes, CharSet>, RuleId> characters_;
};

}  // namespace tessera::grammar
