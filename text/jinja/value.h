// A template's values. They behave as Python's do, and are immutable as in Jinja's sandbox.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/budget.h"
#include "text/marked_text.h"

namespace tessera::jinja {

class Value;
class Object;
using List = std::vector<Value>;
using Dict = std::vector<std::pair<Value, Value>>;  // In order of insertion.

enum class Kind : uint8_t { Undefined, None, Bool, Int, Float, String, List, Dict, Object };

// Python types that differ from a list or a string in only a detail.
enum class Flavor : uint8_t {
  Plain,
  Tuple,
  Generator,  // What `map` and `select` give: true even when empty.
  Markup,     // What `safe` gives: it escapes any string that is added to it.
};

class Value {
 public:
  Value() = default;  // Undefined.
  static Value undefined(std::string_view name);
  static Value none();
  explicit Value(bool value) : kind_(Kind::Bool), integer_(value ? 1 : 0) {}
  template <std::integral T>
  explicit Value(T value) : kind_(Kind::Int), integer_(static_cast<int64_t>(value)) {}
  explicit Value(double value);
  // An integer beyond 64 bits. It computes as a float, and prints as its digits.
  static Value long_integer(std::string digits);
  explicit Value(MarkedText text, Flavor flavor = Flavor::Plain);
  explicit Value(std::string_view text) : Value(MarkedText(std::string(text))) {}
  explicit Value(const char* text) : Value(std::string_view(text)) {}
  explicit Value(List list, Flavor flavor = Flavor::Plain);
  explicit Value(Dict dict);
  // `holds` is the value that the object keeps alive, if any.
  Value(std::shared_ptr<Object> object, const Value& holds);

  Kind kind() const { return kind_; }
  Flavor flavor() const { return flavor_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_integral() const { return is(Kind::Int) || is(Kind::Bool); }
  bool is_number() const { return is_integral() || is(Kind::Float); }
  bool is_absent() const { return is(Kind::Undefined) || is(Kind::None); }
  bool truthy() const;

  // Each fails for a value of another kind.
  int64_t integer() const;
  double number() const;
  const MarkedText& text() const;
  const std::string& str() const { return text().str(); }
  const List& list() const;
  const Dict& dict() const;
  Object& object() const;
  const std::string* long_digits() const;  // Null for all but a long_integer().

  // What a for loop visits: a list's items, a dict's keys or a string's characters.
  List items() const;
  size_t length() const;

  // Fails with a message that says what was `wanted` instead of this value.
  [[noreturn]] void reject(std::string_view wanted) const;

 private:
  void contain(const Value& child);

  Kind kind_ = Kind::Undefined;
  Flavor flavor_ = Flavor::Plain;
  int nesting_ = 0;      // Bounded, so that recursion over a value is.
  int64_t integer_ = 0;  // Or a float's bits.
  std::shared_ptr<void> data_;
};

bool operator==(const Value& a, const Value& b);
bool operator<(const Value& a, const Value& b);

const Value* find(const Dict& dict, const Value& key);
const Value* find(const Dict& dict, std::string_view key);
void assign(Dict& dict, Value key, Value value);

// Growth that respects the limits.
void append(MarkedText& text, const MarkedText& more);
void append(List& list, Value item);

struct Arguments {
  List positional;
  Dict named;

  // The argument at that position or with that name, else `otherwise`.
  Value get(size_t position, std::string_view name, Value otherwise = {}) const;
  Arguments without_first() const;
};

// A value with behaviour of its own: a function, a namespace or a loop's state.
class Object {
 public:
  virtual ~Object() = default;
  virtual Value attribute(std::string_view name) const { return Value::undefined(name); }
  virtual Value call(const Arguments& arguments) const;
  virtual bool callable() const { return false; }
};

Value make_function(std::function<Value(const Arguments&)> body, const Value& holds = {});

}  // namespace tessera::jinja
