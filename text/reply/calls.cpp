#include "text/reply/calls.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "text/reply/white_space.h"

namespace tessera {
namespace {

using Json = nlohmann::ordered_json;
using Status = CallReading::Status;

constexpr int kMaxDepth = 48;  // Less than a request's limit: a call comes back in the next one.
constexpr size_t kMaxNameBytes = 1024;

// Ends a reading. It does not leave this file.
struct Halt {
  Status status;
};

void require(bool well_formed) {
  if (!well_formed) throw Halt{Status::kMalformed};
}

// A place in a text that may yet grow. Whatever needs to see past the end halts with kUnfinished.
class Cursor {
 public:
  explicit Cursor(std::string_view text) : rest_(text) {}

  std::string_view rest() const { return rest_; }

  char peek() const {
    if (rest_.empty()) throw Halt{Status::kUnfinished};
    return rest_.front();
  }

  void skip_space() {
    while (is_space(peek())) rest_.remove_prefix(1);
  }

  // White space may come before the tag, and any amount stands for that within it.
  bool accept(std::string_view tag) {
    Cursor ahead = *this;
    bool loose = true;
    for (const char expected : tag) {
      if (!is_space(expected)) {
        if (loose) ahead.skip_space();
        if (ahead.take() != expected) return false;
      }
      loose = is_space(expected);
    }
    *this = ahead;
    return true;
  }

  void expect(std::string_view tag) { require(accept(tag)); }
  bool sees(std::string_view tag) const { return Cursor(*this).accept(tag); }

  void skip_to(char wanted) {
    while (peek() != wanted) rest_.remove_prefix(1);
  }

  // The text before `end`, which is passed too.
  std::string_view until(std::string_view end) {
    const size_t size = rest_.find(end);
    if (size == std::string_view::npos) throw Halt{Status::kUnfinished};
    const std::string_view text = rest_.substr(0, size);
    rest_.remove_prefix(size + end.size());
    return text;
  }

  // What comes before one of `ends`, on this line and outside any tag.
  std::string word(std::string_view ends) {
    skip_space();
    std::string word;
    while (ends.find(peek()) == std::string_view::npos) {
      require(peek() != '\n' && peek() != '<' && word.size() < kMaxNameBytes);
      word += take();
    }
    return std::string(trim_space(word));
  }

  // As far as its brackets balance.
  std::string_view json_object() {
    skip_space();
    require(peek() == '{');
    const std::string_view start = rest_;
    for (int depth = 0;;) {
      const char c = take();
      require(c != '<');
      if (c == '"') skip_string();
      if (c == '{' || c == '[') ++depth;
      if ((c == '}' || c == ']') && --depth == 0) break;
    }
    return start.substr(0, start.size() - rest_.size());
  }

 private:
  char take() {
    const char c = peek();
    rest_.remove_prefix(1);
    return c;
  }

  void skip_string() {
    for (char c = take(); c != '"'; c = take())
      if (c == '\\') take();
  }

  std::string_view rest_;
};

// Discarded if it is not JSON. Templates print the scalars of earlier calls as Python does, and
// models follow them.
Json parse_value(std::string_view text) {
  text = trim_space(text);
  if (text == "True" || text == "False") return text == "True";
  if (text == "None") return nullptr;
  bool too_deep = false;
  const auto watch = [&too_deep](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    too_deep |= depth > kMaxDepth;
    return !too_deep;
  };
  Json value = Json::parse(text, watch, /*allow_exceptions=*/false);
  return too_deep ? Json(Json::value_t::discarded) : value;
}

Json require_value(std::string_view text) {
  Json value = parse_value(text);
  require(!value.is_discarded());
  return value;
}

const Json& member(const Json& object, const std::string& key) {
  static const Json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

// Qwen's XML writes the string "1" and the number 1 alike. The tool's schema tells them apart.
class TypeGuide {
 public:
  explicit TypeGuide(const Json& parameters) : root_(parameters) {}

  // The JSON that `text` spells, unless the schema wants a string in its place.
  Json read(const std::string& key, std::string_view text) {
    const Json& schema = property(key);
    Json value = parse_value(text);
    if (value.is_discarded() || value.is_string()) return text;
    return admits(schema, value) || !admits(schema, text) ? value : Json(text);
  }

 private:
  const Json& property(const std::string& key) {
    const Json* schema = &member(root_, "additionalProperties");
    steps_ = 0;
    find_property(root_, key, schema);
    return *schema;
  }

  void find_property(const Json& object, const std::string& key, const Json*& found) {
    if (!object.is_object() || ++steps_ > kMaxSteps) return;
    if (const Json& own = member(member(object, "properties"), key); !own.is_null()) {
      found = &own;
      return;
    }
    find_property(target(object), key, found);
    for (const char* const keyword : {"allOf", "anyOf", "oneOf"})
      for (const Json& part : member(object, keyword)) find_property(part, key, found);
  }

  bool admits(const Json& schema, const Json& value) {
    steps_ = 0;
    return fits(schema, value);
  }

  // By types and listed values alone.
  bool fits(const Json& schema, const Json& value) {
    if (!schema.is_object() || ++steps_ > kMaxSteps) return true;
    const auto any = [&schema](const char* keyword, const auto& holds) {
      const Json& list = member(schema, keyword);
      return list.is_null() || std::any_of(list.begin(), list.end(), holds);
    };
    const auto names_it = [&value](const Json& type) {
      return type == value.type_name() || (type == "integer" && value.is_number_integer());
    };
    const auto is_it = [&value](const Json& listed) { return listed == value; };
    const auto takes_it = [&](const Json& part) { return fits(part, value); };
    const Json& all = member(schema, "allOf");
    return any("type", names_it) && any("enum", is_it) && any("anyOf", takes_it) &&
           any("oneOf", takes_it) && std::all_of(all.begin(), all.end(), takes_it) &&
           (!schema.contains("const") || is_it(schema["const"])) && takes_it(target(schema));
  }

  // Of a local $ref; otherwise null.
  const Json& target(const Json& schema) const {
    static const Json none;
    try {
      const Json& reference = member(schema, "$ref");
      if (!reference.is_string()) return none;
      return root_.at(Json::json_pointer(reference.get<std::string>().substr(1)));
    } catch (const std::exception&) {
      return none;
    }
  }

  static constexpr int kMaxSteps = 256;  // References may form a cycle.

  const Json& root_;
  int steps_ = 0;
};

Json read_gemma_value(Cursor& in, int depth);

template <class ReadItem>
void read_gemma_list(Cursor& in, std::string_view close, const ReadItem& read_item) {
  if (in.accept(close)) return;
  do read_item();
  while (in.accept(","));
  in.expect(close);
}

Json read_gemma_object(Cursor& in, int depth) {
  Json object = Json::object();
  read_gemma_list(in, "}", [&] {
    const std::string key(in.accept(kGemmaQuote) ? std::string(in.until(kGemmaQuote))
                                                 : in.word(":"));
    in.expect(":");
    object[key] = read_gemma_value(in, depth + 1);
  });
  return object;
}

Json read_gemma_value(Cursor& in, int depth) {
  require(depth <= kMaxDepth);
  if (in.accept(kGemmaQuote)) return in.until(kGemmaQuote);
  if (in.accept("{")) return read_gemma_object(in, depth);
  if (!in.accept("[")) return require_value(in.word(",]}\n"));
  Json array = Json::array();
  read_gemma_list(in, "]", [&] { array.push_back(read_gemma_value(in, depth + 1)); });
  return array;
}

// An end tag is the value's own, as in an XML file, unless an argument or the call's end follows.
// Such a value stops short of either, so that a malformed call cannot swallow the next.
std::string_view until_end_tag(Cursor& in, const CallSyntax& syntax) {
  const std::string_view start = in.rest();
  const std::string_view end = trim_space(syntax.tags.after_value);
  const auto at_markup = [&] {
    return in.sees(syntax.tags.before_key) || in.sees(syntax.after_arguments);
  };
  in.until(end);
  while (!at_markup()) {
    for (in.skip_to('<'); !in.accept(end); in.skip_to('<')) {
      require(!at_markup());
      in.expect("<");
    }
  }
  return start.substr(0, start.size() - in.rest().size() - end.size());
}

// A value lies between its tags exactly, but for a line break that belongs to either.
std::string_view read_tagged_text(Cursor& in, const CallSyntax& syntax) {
  const ArgumentTags& tags = syntax.tags;
  std::string_view text = until_end_tag(in, syntax);
  if (tags.before_string.ends_with('\n') && text.starts_with('\n')) text.remove_prefix(1);
  if (tags.after_value.starts_with('\n') && text.ends_with('\n')) text.remove_suffix(1);
  return text;
}

Json read_tagged_arguments(Cursor& in, const CallSyntax& syntax, const Json& parameters) {
  const ArgumentTags& tags = syntax.tags;
  Json arguments = Json::object();
  while (in.accept(tags.before_key)) {
    const std::string key = in.word(tags.before_string.substr(0, 1));
    const bool marked_as_string = in.accept(tags.before_string);
    if (!marked_as_string) in.expect(tags.before_json);
    const std::string_view text = read_tagged_text(in, syntax);
    if (tags.before_string == tags.before_json)
      arguments[key] = TypeGuide(parameters).read(key, text);
    else
      arguments[key] = marked_as_string ? Json(text) : require_value(text);
  }
  return arguments;
}

ToolCall make_call(std::string name, const Json& arguments) {
  return {std::move(name), arguments.dump(-1, ' ', false, Json::error_handler_t::replace)};
}

// The name and the arguments are members of one object, which models write in more than one way.
ToolCall read_json_call(Cursor& in, const CallSyntax& syntax, const Json& tools) {
  in.expect(syntax.trigger);
  const Json call = require_value(in.json_object());
  const Json& name = member(call, "name");
  require(name.is_string() && tools.contains(name.get<std::string>()));
  Json arguments = member(call, call.contains("arguments") ? "arguments" : "parameters");
  if (arguments.is_string()) arguments = parse_value(arguments.get<std::string>());
  if (call.size() == 1 && !syntax.trigger.empty()) arguments = Json::object();
  require(arguments.is_object());
  in.expect(syntax.after_arguments.substr(1));  // Less the object's own brace.
  return make_call(name.get<std::string>(), arguments);
}

ToolCall read_call(Cursor& in, const CallSyntax& syntax, const Json& tools) {
  if (syntax.form == ArgumentForm::kJson) return read_json_call(in, syntax, tools);
  const bool gemma = syntax.form == ArgumentForm::kGemma;
  const std::string_view after_name = gemma ? "{" : syntax.after_name;
  in.expect(syntax.before_name);
  std::string name = in.word(after_name.substr(0, 1));
  require(tools.contains(name));
  in.expect(after_name);
  const Json arguments =
      gemma ? read_gemma_object(in, 0) : read_tagged_arguments(in, syntax, tools[name]);
  in.expect(syntax.after_arguments);
  return make_call(std::move(name), arguments);
}

}  // namespace

CallReading read_calls(std::string_view text, const CallSyntax& syntax, const Json& tools) {
  try {
    Cursor in(text);
    CallReading reading;
    in.expect(syntax.before_calls);
    do reading.calls.push_back(read_call(in, syntax, tools));
    while (!in.accept(syntax.after_calls));
    reading.size = text.size() - in.rest().size();
    return reading;
  } catch (const Halt& halt) {
    return {.status = halt.status};
  }
}

}  // namespace tessera
