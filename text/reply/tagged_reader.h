// Rewrites arguments in tags, such as Qwen's XML, as the members of a JSON object, while they are
// being written.
//
// Values are not escaped, so a tag within one is either its text or a sign that the model has left
// out or misspelt the value's end tag. Where both are likely the call stays unfinished.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "text/reply/argument_type.h"
#include "text/reply/cursor.h"
#include "text/reply/syntax.h"

namespace tessera::reply {

class TaggedReader {
 public:
  // `parameters` is the tool's schema. With `exact`, a value ends at its first end tag and no
  // sooner, as in a grammar.
  TaggedReader(const CallSyntax& syntax, const nlohmann::ordered_json& parameters, bool exact)
      : syntax_(&syntax), parameters_(&parameters), exact_(exact) {}

  bool can_start(Cursor in) const;
  std::string step(Cursor& in);  // The next piece of JSON, perhaps empty.
  bool done() const { return done_; }

 private:
  enum class Form : uint8_t { kBySchema, kString, kJson };

  struct StartTag {
    std::string key;
    Form form = Form::kBySchema;
  };

  struct Value {
    std::string key;
    ArgumentType type;
    Form form;
    bool on_own_lines;
    bool crlf;  // Its start tag's line ends so.
    std::string text;
    std::set<std::string, std::less<>> opened;  // The names of the start tags in it.
    bool in_cdata = false;
    bool has_markup = false;  // A call's. Then further tags are no slips.
    bool has_end_tag = false;
    int open_elements = 0;   // That are named like an argument's, as in an XML file.
    int open_arguments = 0;  // Those of them that may be the call's own.
  };

  bool awaits(const std::string& key) const;
  std::string_view element() const;
  std::optional<StartTag> accept_start_tag(Cursor& in) const;
  bool names_argument(Cursor in) const;
  bool value_follows(Cursor in) const;
  bool ends_call(Cursor in) const;
  bool closes_call(Cursor in, bool placed_as_tag) const;
  bool spare_end_tag_follows(Cursor in, bool within_call) const;

  std::string begin_value(Cursor& in, const StartTag& tag);
  std::string continue_value(Cursor& in, Value& value);
  std::string continue_cdata(Cursor& in, Value& value);
  bool ends_at_end_tag(Cursor after, bool placed_as_tag, Value& value) const;
  bool ends_at_misspelt_tag(Cursor& in, Value& value) const;
  bool lacks_end_tag(Cursor at, bool after_line_break, Value& value) const;
  std::string end_value(const Value& value);
  static bool ends_in_stray_tag(const Value& value);
  static std::string add(std::string_view text, Value& value);

  const CallSyntax* syntax_;
  const nlohmann::ordered_json* parameters_;
  bool exact_;
  std::set<std::string> keys_;
  std::optional<Value> value_;
  bool done_ = false;
};

}  // namespace tessera::reply
