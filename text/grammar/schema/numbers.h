// The spellings of numbers that meet a schema's bounds.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/automaton.h"

namespace tessera::grammar {

// A number as exactly as a schema wrote it.
struct Decimal {
  explicit Decimal(std::string_view json_number);

  bool negative = false;
  std::string whole;     // "0", or without leading zeros.
  std::string fraction;  // Without trailing zeros.

  std::string str() const;
};

struct Bound {
  Decimal value;
  bool upper;
  bool exclusive;
};

struct NumberLimits {
  bool integer = false;
  std::vector<Bound> bounds;
  std::vector<Decimal> divisors;
};

// Digits are limited, so that a model cannot write them for ever. Under a bound or a divisor there
// is no exponent, and a fraction has at most 15 digits in all, which a double keeps apart.
Automaton number_spellings(const NumberLimits& limits, Budget& budget);

// The spellings of the integers that meet the limits. Nothing if there are more than `max`.
std::optional<std::vector<std::string>> list_integers(const NumberLimits& limits, size_t max,
                                                      Budget& budget);

bool meets(const Decimal& number, const NumberLimits& limits, Budget& budget);

}  // namespace tessera::grammar
