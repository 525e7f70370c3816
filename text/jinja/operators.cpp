#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "text/jinja/builtins.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace tessera::jinja {
namespace {

int64_t integer_arithmetic(Operator op, int64_t a, int64_t b) {
  int64_t result = 1;
  bool overflow = false;
  if (op == Operator::Add) {
    overflow = __builtin_add_overflow(a, b, &result);
  } else if (op == Operator::Subtract) {
    overflow = __builtin_sub_overflow(a, b, &result);
  } else if (op == Operator::Multiply) {
    overflow = __builtin_mul_overflow(a, b, &result);
  } else if (op == Operator::Power) {
    Budget::spend(b);
    for (; b > 0 && !overflow; --b) overflow = __builtin_mul_overflow(result, a, &result);
  } else if (b == -1) {  // The one divisor that can overflow.
    return op == Operator::Modulo ? 0 : integer_arithmetic(Operator::Subtract, 0, a);
  } else {  // Python rounds down where C++ rounds towards zero.
    const int64_t borrow = a % b != 0 && (a < 0) != (b < 0) ? 1 : 0;
    result = op == Operator::Modulo ? a % b + borrow * b : a / b - borrow;
  }
  if (overflow) fail("an integer does not fit in 64 bits");
  return result;
}

double float_arithmetic(Operator op, double a, double b) {
  switch (op) {
    case Operator::Add: return a + b;
    case Operator::Subtract: return a - b;
    case Operator::Multiply: return a * b;
    case Operator::Divide: return a / b;
    case Operator::Power: return std::pow(a, b);
    default: break;
  }
  double rest = std::fmod(a, b);
  if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
  return op == Operator::Modulo ? std::copysign(rest, b) : std::round((a - rest) / b);
}

Value arithmetic(Operator op, const Value& a, const Value& b) {
  const double x = a.number();
  const double y = b.number();
  if (y == 0 && (op == Operator::Divide || op == Operator::FloorDivide || op == Operator::Modulo))
    fail("division by zero");
  const bool fractional = op == Operator::Divide || (op == Operator::Power && y < 0);
  if (a.is_integral() && b.is_integral() && !fractional)
    return Value(integer_arithmetic(op, a.integer(), b.integer()));
  return Value(float_arithmetic(op, x, y));
}

Value concatenate(MarkedText a, const MarkedText& b, Flavor flavor = Flavor::Plain) {
  append(a, b);
  return Value(std::move(a), flavor);
}

Value add(const Value& a, const Value& b) {
  if (a.flavor() == Flavor::Markup || b.flavor() == Flavor::Markup) {
    const auto escaped = [](const Value& value) {
      return value.flavor() == Flavor::Markup ? value.text() : escape_html(value.text());
    };
    return concatenate(escaped(a), escaped(b), Flavor::Markup);
  }
  if (a.is(Kind::String)) return concatenate(a.text(), b.text());
  if (!a.is(Kind::List)) return arithmetic(Operator::Add, a, b);
  List items = a.list();
  for (const Value& item : b.list()) append(items, item);
  return Value(std::move(items), a.flavor());
}

bool is_sequence(const Value& value) { return value.is(Kind::String) || value.is(Kind::List); }

Value repeat(const Value& sequence, int64_t times) {
  if (sequence.length() == 0) return sequence;
  if (sequence.is(Kind::String)) {
    MarkedText text;
    for (; times > 0; --times) append(text, sequence.text());
    return Value(std::move(text));
  }
  List items;
  for (; times > 0; --times)
    for (const Value& item : sequence.list()) append(items, item);
  return Value(std::move(items), sequence.flavor());
}

Value multiply(const Value& a, const Value& b) {
  if (is_sequence(a)) return repeat(a, b.integer());
  return is_sequence(b) ? repeat(b, a.integer()) : arithmetic(Operator::Multiply, a, b);
}

Value modulo(const Value& a, const Value& b) {
  if (!a.is(Kind::String)) return arithmetic(Operator::Modulo, a, b);
  return Value(format_percent(a.text(), b.flavor() == Flavor::Tuple ? b.list() : List{b}));
}

bool contains(const Value& container, const Value& item) {
  switch (container.kind()) {
    case Kind::Undefined: return false;
    case Kind::String: return container.str().find(item.str()) != std::string::npos;
    case Kind::Dict: return find(container.dict(), item) != nullptr;
    default: return std::ranges::find(container.list(), item) != container.list().end();
  }
}

Value substring(const Value& string, int64_t begin, int64_t end) {
  const MarkedText& text = string.text();
  Budget::spend(end / 8);
  return Value(text.slice(byte_offset(text.str(), begin), byte_offset(text.str(), end)));
}

}  // namespace

Value apply(Operator op, const Value& a, const Value& b) {
  switch (op) {
    case Operator::Add: return add(a, b);
    case Operator::Multiply: return multiply(a, b);
    case Operator::Modulo: return modulo(a, b);
    case Operator::Concatenate: return concatenate(to_text(a), to_text(b));
    case Operator::Equal: return Value(a == b);
    case Operator::NotEqual: return Value(a != b);
    case Operator::Less: return Value(a < b);
    case Operator::LessEqual: return Value(a < b || a == b);
    case Operator::Greater: return Value(b < a);
    case Operator::GreaterEqual: return Value(b < a || a == b);
    case Operator::In: return Value(contains(b, a));
    case Operator::NotIn: return Value(!contains(b, a));
    default: return arithmetic(op, a, b);
  }
}

Value get_attribute(const Value& value, std::string_view name) {
  if (value.is(Kind::Undefined)) value.reject("a value with attributes");
  if (value.is(Kind::Object)) return value.object().attribute(name);
  if (auto method = bind_method(value, name)) return *method;
  const Value* item = value.is(Kind::Dict) ? find(value.dict(), name) : nullptr;
  return item != nullptr ? *item : Value::undefined(name);
}

Value get_item(const Value& value, const Value& key) {
  if (value.is(Kind::Undefined)) value.reject("a value with items");
  if (value.is(Kind::Dict)) {
    if (const Value* item = find(value.dict(), key)) return *item;
  } else if (is_sequence(value) && key.is_integral()) {
    const auto length = static_cast<int64_t>(value.length());
    const int64_t index = key.integer() + (key.integer() < 0 ? length : 0);
    if (index >= 0 && index < length)
      return value.is(Kind::List) ? value.list()[index] : substring(value, index, index + 1);
  }
  if (key.is(Kind::String)) return get_attribute(value, key.str());
  return Value::undefined("item " + to_repr(key).str());
}

Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  if (!is_sequence(value)) value.reject("a string or a list");
  const auto length = static_cast<int64_t>(value.length());
  const int64_t stride = step.is(Kind::None) ? 1 : std::min(step.integer(), length + 1);
  if (stride == 0) fail("a slice's step cannot be zero");
  const int64_t low = stride > 0 ? 0 : -1;
  const int64_t high = low + length;
  const auto bound = [&](const Value& given, int64_t otherwise) {
    if (given.is(Kind::None)) return otherwise;
    return std::clamp(given.integer() + (given.integer() < 0 ? length : 0), low, high);
  };
  const int64_t begin = bound(start, stride > 0 ? low : high);
  const int64_t end = bound(stop, stride > 0 ? high : low);
  if (value.is(Kind::String) && stride == 1) return substring(value, begin, std::max(begin, end));

  const Value source = value.is(Kind::List) ? value : Value(value.items());
  List items;
  for (int64_t i = begin; stride > 0 ? i < end : i > end; i += stride)
    items.push_back(source.list()[i]);
  return value.is(Kind::List) ? Value(std::move(items), value.flavor()) : Value(join(items, {}));
}

int64_t to_integer(double number) {
  if (!(std::abs(number) < 0x1p63)) fail("an integer does not fit in 64 bits");
  return static_cast<int64_t>(number);
}

}  // namespace tessera::jinja
