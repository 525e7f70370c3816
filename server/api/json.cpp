#include "server/api/json.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "server/api_error.h"
#include "server/limits.h"

namespace tessera {
namespace {

// nlohmann's lexer takes several nanoseconds a byte, and an image is megabytes of base64. So long
// strings that need no decoding go round it.
struct Abridged {
  std::string text;                            // With those strings empty.
  std::map<size_t, std::string_view> strings;  // By their place among all strings and keys.
};

bool is_plain_ascii(std::string_view text) {
  unsigned flags = 0;  // Without a branch, this is several times quicker.
  for (const uint8_t c : text) flags |= c | (c - unsigned{' '});
  return flags < 0x80 && text.find('\\') == std::string_view::npos;
}

size_t closing_quote(std::string_view text, size_t opening) {
  size_t at = text.find('"', opening + 1);
  while (at != text.npos && (at - text.find_last_not_of('\\', at - 1)) % 2 == 0)
    at = text.find('"', at + 1);
  return at;
}

Abridged abridge(std::string_view text) {
  constexpr size_t kLongBytes = 4096;
  Abridged result;
  size_t copied = 0;
  for (size_t place = 0, at = text.find('"'); at != text.npos; ++place) {
    const size_t end = closing_quote(text, at);
    if (end == text.npos) break;
    if (const std::string_view inside = text.substr(at + 1, end - at - 1);
        inside.size() >= kLongBytes && is_plain_ascii(inside)) {
      result.text += text.substr(copied, at + 1 - copied);
      result.strings[place] = inside;
      copied = end;
    }
    at = text.find('"', end + 1);
  }
  result.text += text.substr(copied);
  return result;
}

// nlohmann's own builder has no limit on depth, and is quadratic in an ordered object's keys.
class Builder final : public nlohmann::json_sax<Json> {
 public:
  Builder(bool only_arguments, std::map<size_t, std::string_view> long_strings)
      : only_arguments_(only_arguments), long_strings_(std::move(long_strings)) {}

  Json take() { return std::move(open_.front().values.front()); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& text) override {
    if (text.find_first_of(".eE") != std::string::npos || !in_arguments()) return add(value);
    return add(Json::binary({text.begin(), text.end()}));
  }
  bool string(std::string& value) override { return add(whole(value)); }
  bool binary(Json::binary_t& /*value*/) override { return false; }

  bool start_array(size_t /*size*/) override { return open(); }
  bool start_object(size_t /*size*/) override { return open(); }
  bool key(std::string& key) override {
    open_.back().keys.push_back(whole(key));
    return true;
  }

  bool end_array() override { return add(close().values); }
  bool end_object() override {
    Container members = close();
    Json::object_t object;
    object.reserve(members.keys.size());
    std::map<std::string_view, Json*> seen;
    for (size_t i = 0; i < members.keys.size(); ++i) {
      Json*& value = seen[members.keys[i]];
      if (value == nullptr) value = &object.emplace_back(members.keys[i], nullptr).second;
      *value = std::move(members.values[i]);  // Of repeated keys, the last wins.
    }
    return add(std::move(object));
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    // Drops the exception's id, and the text read so far, which may be megabytes long.
    std::string_view reason = error.what();
    reason.remove_prefix(reason.find("] ") + 2);
    reason = reason.substr(0, std::min<size_t>(reason.find("; last read"), 300));
    throw ApiError(400, fmt::format("The request's body is not valid JSON in UTF-8: {}.", reason));
  }

 private:
  struct Container {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  std::string whole(std::string& parsed) {
    const auto found = long_strings_.find(strings_++);
    return found != long_strings_.end() ? std::string(found->second) : std::move(parsed);
  }

  template <class Value>
  bool add(Value&& value) {
    open_.back().values.emplace_back(std::forward<Value>(value));
    return true;
  }

  // At messages[].tool_calls[].function.arguments, messages[].content[].input or input[].arguments.
  bool in_arguments() const {
    const auto is_at = [](const Container& object, std::string_view key) {
      return !object.keys.empty() && object.keys.back() == key;
    };
    if (only_arguments_) return true;
    return open_.size() > 3 && (is_at(open_[1], "messages") || is_at(open_[1], "input")) &&
           std::any_of(open_.begin() + 3, open_.end(), [&](const Container& object) {
             return is_at(object, "arguments") || is_at(object, "input");
           });
  }

  bool open() {
    if (open_.size() > kMaxJsonDepth) {
      const std::vector<std::string>& fields = open_[1].keys;
      throw ApiError(400, fmt::format("The request nests deeper than {} levels.", kMaxJsonDepth),
                     fields.empty() ? "" : fields.back().substr(0, 100));
    }
    open_.emplace_back();
    return true;
  }

  Container close() {
    Container closed = std::move(open_.back());
    open_.pop_back();
    return closed;
  }

  bool only_arguments_;
  std::map<size_t, std::string_view> long_strings_;
  size_t strings_ = 0;
  std::vector<Container> open_{1};  // The first receives the document.
};

enum class Surrogate : uint8_t { kNone, kHigh, kLow };

constexpr size_t kEscapeBytes = 6;  // Of \uD83C.

Surrogate surrogate_at(std::string_view text, size_t at) {
  const std::string_view escape = text.substr(at, kEscapeBytes);
  if (!escape.starts_with("\\u")) return Surrogate::kNone;
  unsigned code = 0;
  std::from_chars(escape.data() + 2, escape.data() + escape.size(), code, 16);
  if (code < 0xD800 || code > 0xDFFF) return Surrogate::kNone;
  return code < 0xDC00 ? Surrogate::kHigh : Surrogate::kLow;
}

// JavaScript clients cut text by UTF-16 units, and nlohmann refuses the half pair that is left.
std::string replace_lone_surrogates(std::string text) {
  for (size_t at = text.find('\\'); at != std::string::npos; at = text.find('\\', at + 2)) {
    const Surrogate first = surrogate_at(text, at);
    if (first == Surrogate::kHigh && surrogate_at(text, at + kEscapeBytes) == Surrogate::kLow)
      at += kEscapeBytes;
    else if (first != Surrogate::kNone)
      text.replace(at, kEscapeBytes, "\\uFFFD");
  }
  return text;
}

Json build(Abridged source, bool only_arguments) {
  Builder builder(only_arguments, std::move(source.strings));
  Json::sax_parse(replace_lone_surrogates(std::move(source.text)), &builder);
  return builder.take();
}

Json parse(std::string_view text, bool only_arguments) {
  Abridged abridged = abridge(text);
  if (abridged.text.size() > kMaxBodyBytes)
    throw ApiError(
        413, fmt::format("Without its images, the request's body is over the limit of {} MiB.",
                         kMaxBodyBytes >> 20));
  if (abridged.strings.empty()) return build(std::move(abridged), only_arguments);
  try {
    return build(std::move(abridged), only_arguments);
  } catch (const ApiError&) {  // Again, for the error's position in the client's own text.
    return build({std::string(text)}, only_arguments);
  }
}

// Clients in languages with one kind of number write 2.0 for 2. Saturates.
std::optional<int64_t> whole_number(const Json& value) {
  constexpr int64_t kMax = std::numeric_limits<int64_t>::max();
  if (value.is_number_unsigned()) return std::min<uint64_t>(value.get<uint64_t>(), kMax);
  if (value.is_number_integer()) return value.get<int64_t>();
  if (!value.is_number_float()) return std::nullopt;
  const double number = value.get<double>();
  if (number != std::trunc(number)) return std::nullopt;
  return static_cast<int64_t>(std::clamp(number, -0x1p62, 0x1p62));
}

}  // namespace

Json parse_object(std::string_view text) {
  Json body = parse(text, /*only_arguments=*/false);
  if (!body.is_object())
    throw ApiError(
        400, fmt::format("The request's body must be a JSON object, not {}.", describe(body)));
  return body;
}

std::optional<Json> parse_arguments(std::string_view text) {
  try {
    return parse(text, /*only_arguments=*/true);
  } catch (const ApiError&) {
    return std::nullopt;
  }
}

std::string dump(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

std::string describe(const Json& value) {
  if (value.is_structured()) return fmt::format("an {}", value.type_name());
  const std::string text = dump(value);
  return text.size() <= 60 ? text : text.substr(0, 57) + "...";
}

Field::Field(const Json* value, std::string path)
    : value_(value != nullptr && value->is_null() ? nullptr : value), path_(std::move(path)) {}

Field Field::operator[](std::string_view key) const {
  std::string path = fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", key);
  if (value_ == nullptr) return {nullptr, std::move(path)};
  const auto found = object().find(key);
  return {found == value_->end() ? nullptr : &*found, std::move(path)};
}

bool Field::flag(bool fallback) const {
  if (value_ == nullptr) return fallback;
  if (!value_->is_boolean()) expected("true or false");
  return value_->get<bool>();
}

int64_t Field::integer(int64_t least, int64_t most, int64_t fallback) const {
  if (value_ == nullptr) return fallback;
  const std::optional<int64_t> number = whole_number(*value_);
  if (number && least <= *number && *number <= most) return *number;
  using Range = std::numeric_limits<int64_t>;
  if (least == Range::min()) expected("an integer");
  if (most == Range::max()) expected(fmt::format("an integer of at least {}", least));
  expected(fmt::format("an integer from {} to {}", least, most));
}

float Field::number(double least, double most, float fallback) const {
  if (value_ == nullptr) return fallback;
  if (!value_->is_number() || value_->get<double>() < least || value_->get<double>() > most)
    expected(fmt::format("a number from {} to {}", least, most));
  return value_->get<float>();
}

const Json& Field::json() const {
  if (value_ == nullptr) refuse("is required", "missing_required_parameter");
  return *value_;
}

const Json& Field::object() const {
  if (!json().is_object()) expected("an object");
  return *value_;
}

const Json& Field::array() const {
  if (!json().is_array()) expected("an array");
  return *value_;
}

const std::string& Field::text() const {
  if (!json().is_string()) expected("a string");
  return value_->get_ref<const std::string&>();
}

const std::string& Field::one_of(std::initializer_list<std::string_view> words) const {
  if (!json().is_string() || std::ranges::count(words, text()) == 0)
    expected(fmt::format("one of {}", fmt::join(words, ", ")));
  return text();
}

std::vector<Token> Field::tokens(int vocab) const {
  std::vector<Token> tokens;
  tokens.reserve(size());
  for (const Json& item : value_->get_ref<const Json::array_t&>()) {
    const std::optional<int64_t> id = whole_number(item);
    if (!id || *id < 0 || *id >= vocab)
      refuse(fmt::format("must hold token ids from 0 to {}, not {}", vocab - 1, describe(item)));
    tokens.push_back(static_cast<Token>(*id));
  }
  return tokens;
}

size_t Field::size() const { return array().size(); }

Field Field::at(size_t index) const {
  return {&array().at(index), fmt::format("{}[{}]", path_, index)};
}

void Field::refuse(std::string_view fault, std::string code) const {
  throw ApiError(400, fmt::format("'{}' {}.", path_, fault), path_, std::move(code));
}

void Field::expected(std::string_view what) const {
  refuse(fmt::format("must be {}, not {}", what, describe(*value_)));
}

}  // namespace tessera
