#include "text/jinja/value.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <optional>

#include "text/unicode.h"

namespace tessera::jinja {
namespace {

constexpr size_t kBytesWrittenPerStep = 16;
constexpr size_t kBytesReadPerStep = 64;

thread_local std::optional<size_t> steps_left;

class Function : public Object {
 public:
  explicit Function(std::function<Value(const Arguments&)> body) : body_(std::move(body)) {}
  Value call(const Arguments& arguments) const override { return body_(arguments); }
  bool callable() const override { return true; }

 private:
  std::function<Value(const Arguments&)> body_;
};

void check_text_size(size_t bytes) {
  if (bytes > kMaxTextBytes)
    fail("a text is longer than " + std::to_string(kMaxTextBytes >> 20) + " MiB");
}

bool same_entries(const Dict& a, const Dict& b) {
  return a.size() == b.size() && std::all_of(a.begin(), a.end(), [&](const auto& entry) {
           const Value* other = find(b, entry.first);
           return other != nullptr && *other == entry.second;
         });
}

}  // namespace

void fail(const std::string& message) { throw TemplateError(message); }

Budget::Budget() { steps_left = kMaxSteps; }

Budget::~Budget() { steps_left.reset(); }

void Budget::spend(size_t steps) {
  if (!steps_left) return;
  if (steps > *steps_left)
    fail("rendering takes more than " + std::to_string(kMaxSteps) + " steps");
  *steps_left -= steps;
}

Value Value::undefined(std::string_view name) {
  Value value;
  value.data_ = std::make_shared<std::string>(name.substr(0, 100));
  return value;
}

Value Value::none() {
  Value value;
  value.kind_ = Kind::None;
  return value;
}

Value::Value(double value) : kind_(Kind::Float), integer_(std::bit_cast<int64_t>(value)) {}

Value Value::long_integer(std::string digits) {
  Value value(std::strtod(digits.c_str(), nullptr));
  value.data_ = std::make_shared<std::string>(std::move(digits));
  return value;
}

Value::Value(MarkedText text, Flavor flavor) : kind_(Kind::String), flavor_(flavor) {
  check_text_size(text.size());
  Budget::spend(2 + text.size() / kBytesWrittenPerStep);
  data_ = std::make_shared<MarkedText>(std::move(text));
}

Value::Value(List list, Flavor flavor) : kind_(Kind::List), flavor_(flavor) {
  for (const Value& item : list) contain(item);
  data_ = std::make_shared<List>(std::move(list));
}

Value::Value(Dict dict) : kind_(Kind::Dict) {
  for (const auto& [key, item] : dict) {
    contain(key);
    contain(item);
  }
  data_ = std::make_shared<Dict>(std::move(dict));
}

Value::Value(std::shared_ptr<Object> object, const Value& holds)
    : kind_(Kind::Object), data_(std::move(object)) {
  contain(holds);
}

void Value::contain(const Value& child) {
  Budget::spend(1);
  int depth = child.nesting_;
  const Level level(depth, kMaxNesting);
  nesting_ = std::max(nesting_, depth);
}

bool Value::truthy() const {
  switch (kind_) {
    case Kind::Undefined:
    case Kind::None: return false;
    case Kind::String: return !static_cast<const MarkedText*>(data_.get())->empty();
    case Kind::List: return flavor_ == Flavor::Generator || !list().empty();
    case Kind::Dict: return !dict().empty();
    case Kind::Object: return true;
    default: return number() != 0;
  }
}

int64_t Value::integer() const {
  if (!is_integral()) reject("an integer");
  return integer_;
}

double Value::number() const {
  if (!is_number()) reject("a number");
  return is(Kind::Float) ? std::bit_cast<double>(integer_) : static_cast<double>(integer_);
}

const MarkedText& Value::text() const {
  if (!is(Kind::String)) reject("a string");
  const auto& text = *static_cast<const MarkedText*>(data_.get());
  Budget::spend(text.size() / kBytesReadPerStep);
  return text;
}

const List& Value::list() const {
  if (!is(Kind::List)) reject("a list");
  return *static_cast<const List*>(data_.get());
}

const Dict& Value::dict() const {
  if (!is(Kind::Dict)) reject("a mapping");
  return *static_cast<const Dict*>(data_.get());
}

Object& Value::object() const {
  if (!is(Kind::Object)) reject("a function or a namespace");
  return *static_cast<Object*>(data_.get());
}

const std::string* Value::long_digits() const {
  return is(Kind::Float) ? static_cast<const std::string*>(data_.get()) : nullptr;
}

List Value::items() const {
  List items;
  if (is(Kind::String)) {
    const MarkedText& all = text();
    for (size_t begin = 0; begin < all.size();) {
      const size_t end = begin + first_character(std::string_view(all.str()).substr(begin)).size;
      append(items, Value(all.slice(std::exchange(begin, end), end)));
    }
  } else if (is(Kind::Dict)) {
    for (const auto& entry : dict()) append(items, entry.first);
  } else if (!is(Kind::Undefined)) {
    Budget::spend(list().size());
    items = list();
  }
  return items;
}

size_t Value::length() const {
  switch (kind_) {
    case Kind::Undefined: return 0;
    case Kind::String: return count_characters(str());
    case Kind::Dict: return dict().size();
    default: return list().size();
  }
}

void Value::reject(std::string_view wanted) const {
  if (is(Kind::Undefined) && data_)
    fail("'" + *static_cast<const std::string*>(data_.get()) + "' is undefined");
  constexpr const char* kNames[] = {
      "an undefined value", "none",   "a boolean", "an integer", "a float",
      "a string",           "a list", "a mapping", "an object"};
  fail("expected " + std::string(wanted) + ", got " + kNames[static_cast<int>(kind_)]);
}

bool operator==(const Value& a, const Value& b) {
  Budget::spend(1);
  if (a.is_integral() && b.is_integral()) return a.integer() == b.integer();
  if (a.is_number() && b.is_number()) return a.number() == b.number();
  if (a.kind() != b.kind()) return false;
  switch (a.kind()) {
    case Kind::String: return a.str() == b.str();
    case Kind::List: return a.flavor() == b.flavor() && a.list() == b.list();
    case Kind::Dict: return same_entries(a.dict(), b.dict());
    case Kind::Object: return &a.object() == &b.object();
    default: return true;
  }
}

bool operator<(const Value& a, const Value& b) {
  Budget::spend(1);
  if (a.is_integral() && b.is_integral()) return a.integer() < b.integer();
  if (a.is(Kind::String)) return a.str() < b.str();
  if (!a.is(Kind::List)) return a.number() < b.number();
  const auto [x, y] = std::ranges::mismatch(a.list(), b.list());
  return y != b.list().end() && (x == a.list().end() || *x < *y);
}

const Value* find(const Dict& dict, const Value& key) {
  for (const auto& entry : dict)
    if (entry.first == key) return &entry.second;
  return nullptr;
}

const Value* find(const Dict& dict, std::string_view key) {
  Budget::spend(dict.size() / 4);
  for (const auto& entry : dict)
    if (entry.first.is(Kind::String) && entry.first.str() == key) return &entry.second;
  return nullptr;
}

void assign(Dict& dict, Value key, Value value) {
  const auto entry = std::ranges::find(dict, key, &Dict::value_type::first);
  if (entry == dict.end()) {
    dict.emplace_back(std::move(key), std::move(value));
  } else {
    entry->second = std::move(value);
  }
}

void append(MarkedText& text, const MarkedText& more) {
  check_text_size(text.size() + more.size());
  Budget::spend(1 + more.size() / kBytesReadPerStep);
  text.append(more);
}

void append(List& list, Value item) {
  if (list.size() >= kMaxItems)
    fail("a list has more than " + std::to_string(kMaxItems) + " items");
  Budget::spend(1);
  list.push_back(std::move(item));
}

Value Arguments::get(size_t position, std::string_view name, Value otherwise) const {
  if (position < positional.size()) return positional[position];
  if (const Value* value = find(named, name)) return *value;
  return otherwise;
}

Arguments Arguments::without_first() const {
  return {List(positional.begin() + (positional.empty() ? 0 : 1), positional.end()), named};
}

Value Object::call(const Arguments& /*arguments*/) const { fail("this object is not a function"); }

Value make_function(std::function<Value(const Arguments&)> body, const Value& holds) {
  return Value(std::make_shared<Function>(std::move(body)), holds);
}

}  // namespace tessera::jinja
