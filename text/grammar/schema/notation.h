// How values are written: as JSON, or in Python's or Gemma's variant of it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "text/grammar/schema/keywords.h"
#include "text/grammar/speller.h"

namespace tessera::grammar {

enum class Style : uint8_t {
  kJson,         // On one line or indented.
  kJsonOneLine,  // As templates print arguments.
  kPython,       // The same, with Python's constants too.
  kGemma,        // Bare keys, unescaped strings between tags, and no white space.
};

// list = open (close | before_first ITEM (between ITEM)* after_last close)
struct Brackets {
  RuleId open = Rules::kEmpty, close = Rules::kEmpty;
  RuleId before_first = Rules::kEmpty, between = Rules::kEmpty, after_last = Rules::kEmpty;
};

class Notation {
 public:
  // No string will hold `terminator`, if there is one.
  Notation(Speller& speller, Style style, std::string_view terminator = {});

  Speller& speller() { return speller_; }

  const Brackets& array() const { return array_; }
  const Brackets& object() const { return object_; }

  RuleId number(const NumberLimits& limits);
  RuleId string(const Automaton& set, int max_length);
  RuleId raw_string(const Automaton& set, int max_length);  // With no quotes or escapes.
  RuleId raw_string(std::string_view text);
  RuleId constant(const Json& value, int depth = 0);

  // With the colon.
  RuleId key(std::string_view name);
  RuleId key(const Automaton& names);

 private:
  RuleId string(std::string_view text);
  bool is_writable(std::string_view text) const;
  Automaton writable(const Automaton& set);

  Speller& speller_;
  Rules& rules_;
  Style style_;
  std::optional<Automaton> terminated_;  // The strings that hold the terminator.
  RuleId quote_, colon_;
  Brackets array_, object_;
  std::map<std::string, RuleId> numbers_;  // By their limits, which zod repeats for every integer.
};

// The keys that can stand unquoted in any family's syntax.
const Automaton& bare_keys();

}  // namespace tessera::grammar
