// Python's operators, and Jinja's rules for looking things up.
#pragma once

#include <cstdint>
#include <string_view>

#include "text/jinja/value.h"

namespace tessera::jinja {

enum class Operator : uint8_t {
  Add,
  Subtract,
  Multiply,
  Divide,
  FloorDivide,
  Modulo,
  Power,
  Concatenate,
  Equal,
  NotEqual,
  Less,
  LessEqual,
  Greater,
  GreaterEqual,
  In,
  NotIn,
};

Value apply(Operator op, const Value& a, const Value& b);

// `a.b` tries Python's attributes and then items; `a[b]` tries them the other way round.
Value get_attribute(const Value& value, std::string_view name);
Value get_item(const Value& value, const Value& key);
// Bounds that were left out are none.
Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step);

// Drops the fraction.
int64_t to_integer(double number);

}  // namespace tessera::jinja
