// What a template can call: filters, tests, methods and global functions.
#pragma once

#include <optional>
#include <string_view>

#include "text/jinja/value.h"

namespace tessera::jinja {

bool is_filter(std::string_view name);
bool is_test(std::string_view name);
// Both fail for a name that they do not know.
Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments);
bool apply_test(std::string_view name, const Value& value, const Arguments& arguments);

// Empty unless the value's Python type has a method of that name.
std::optional<Value> bind_method(const Value& value, std::string_view name);

// Empty unless there is a global function of that name. `namespace` is the evaluator's.
std::optional<Value> find_global(std::string_view name);

// What Python's dict() makes of these arguments.
Dict make_dict(const Arguments& arguments);
List dict_items(const Dict& dict);

// A row of a table of builtins.
template <class Result>
struct Builtin {
  std::string_view name;
  Result (*call)(const Value& self, const Arguments& arguments);
};

template <class Result, size_t Size>
const Builtin<Result>* find_builtin(const Builtin<Result> (&table)[Size], std::string_view name) {
  for (const Builtin<Result>& builtin : table)
    if (builtin.name == name) return &builtin;
  return nullptr;
}

}  // namespace tessera::jinja
