// A client's JSON: parsed within limits, and read through Fields, whose errors name the field.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/device/types.h"

namespace tessera {

using Json = nlohmann::ordered_json;  // Templates print objects in the client's order.

// Takes linear time. Throws ApiError unless `text` is one object within kMaxJsonDepth. Half of a
// surrogate pair becomes U+FFFD. In the arguments of a history's calls, which only a template
// reads, an integer beyond 64 bits is kept as a binary value of its digits.
Json parse_object(std::string_view text);
// The same for a call's arguments by themselves, of any type. Nothing if they do not parse.
std::optional<Json> parse_arguments(std::string_view text);

// On one line unless it has an `indent`. Bytes that are not UTF-8 become U+FFFD.
std::string dump(const Json& value, int indent = -1);

// A value in a request, or its absence: null counts as absent. A method without a `fallback`
// requires the field. Each throws ApiError for a wrong type or range.
class Field {
 public:
  // As a constructor, this would have GCC 14.2 weigh Json's conversion to Field, and fail.
  static Field of(const Json& body) { return {&body, ""}; }

  explicit operator bool() const { return value_ != nullptr; }
  Field operator[](std::string_view key) const;  // Absent if this field is.

  bool flag(bool fallback) const;
  int64_t integer(int64_t least, int64_t most, int64_t fallback) const;
  float number(double least, double most, float fallback) const;
  const Json& json() const;
  const Json& object() const;
  const Json& array() const;
  const std::string& text() const;
  const std::string& one_of(std::initializer_list<std::string_view> words) const;
  std::vector<Token> tokens(int vocab) const;

  size_t size() const;  // Of an array.
  Field at(size_t index) const;

  // `fault` continues a sentence that starts with the field's name: "must be a string".
  [[noreturn]] void refuse(std::string_view fault, std::string code = {}) const;

 private:
  Field(const Json* value, std::string path);
  [[noreturn]] void expected(std::string_view what) const;

  const Json* value_;
  std::string path_;  // "messages[2].role"
};

// A value as an error message quotes it: briefly.
std::string describe(const Json& value);

}  // namespace tessera
