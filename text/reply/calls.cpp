#include "text/reply/calls.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

namespace tessera::reply {
namespace {

using Json = nlohmann::ordered_json;

const Json kNoSchema;

// As an object, as a string that spells one, or as null.
std::string read_whole_arguments(Cursor& in) {
  if (in.accept("null")) return "{}";
  if (in.sees("{")) return read_json(in);
  std::string json = repair_json(read_string(in)).value_or("");
  require(json.starts_with('{'));
  return json;
}

bool sees_object_in_string(Cursor in) { return StringReader::open(in) && in.sees("{"); }

}  // namespace

CallReader::CallReader(Cursor& in, const CallSyntax& syntax, const CallOptions& options)
    : syntax_(&syntax), parameters_(&kNoSchema) {
  if (!syntax.opening.empty()) in.expect(syntax.opening);
  if (syntax.is_one_object()) {
    read_json_head(in, options);
    return;
  }
  read_name(in, options);
  if (syntax.form == ArgumentForm::kTagged)
    require(tagged_.emplace(syntax, *parameters_, options.exact).can_start(in));
  else if (syntax.form == ArgumentForm::kPython)
    begin_keywords(in, options.exact);
  else
    begin_object(in, options.exact);
}

// It is no prose, whatever follows. If nothing does, it has no arguments.
CallReader::CallReader(Cursor& in, const CallSyntax& syntax, std::string name,
                       const CallOptions& options)
    : syntax_(&syntax), parameters_(&kNoSchema) {
  set_name(std::move(name), options);
  if (in.sees("{"))
    object_.emplace(options.exact, parameters_).step(in);
  else
    in_one_piece_ = !in.only_space_is_left();
}

// A tool's name may hold the characters of a `name_end` that is no tag, and those of `before_id`.
void CallReader::read_name(Cursor& in, const CallOptions& options) {
  const std::string_view end = syntax_->name_end;
  const bool python = syntax_->form == ArgumentForm::kPython;
  if (python) in.skip_space();
  std::string_view word = trim_space(in.word(python ? "(<>{\n" : "<>{\n"));
  const bool ended = word.ends_with(end);
  if (ended) word.remove_suffix(end.size());
  if (!syntax_->before_id.empty()) word = word.substr(0, word.rfind(syntax_->before_id));
  const std::string name(trim_end(word));
  set_name(options.tools.contains(name) ? name : std::string(unquoted(name)), options);
  if (!ended) in.expect(end);
}

// Qwen2.5's template shows a call in double braces. A call that has its trigger and its name when
// the reply stops is unfinished, and no prose.
void CallReader::read_json_head(Cursor& in, const CallOptions& options) {
  if (options.after_trigger) in.accept("{");
  try {
    read_members(in, options);
  } catch (const Malformed&) {
    require(options.after_trigger && !name_.empty() && in.only_space_is_left());
    in_one_piece_ = true;
  }
}

// The name and the arguments are members of one object, which models write in more than one way.
void CallReader::read_members(Cursor& in, const CallOptions& options) {
  bool has_arguments = false;
  do {
    const std::string key = read_key(in, /*exact=*/false);
    if (key == syntax_->name_key) {
      set_name(read_string(in), options);
    } else if (key != "arguments" && key != "parameters") {
      skip_label(in, key);
    } else if (!name_.empty() && in.sees("{")) {
      return begin_object(in, options.exact);
    } else if (!name_.empty() && sees_object_in_string(in)) {
      in_one_piece_ = true;
      return;
    } else {
      first_piece_ = read_whole_arguments(in);
      first_piece_.pop_back();
      has_arguments = true;
    }
    if (has_arguments && !name_.empty()) return;
  } while (in.accept(","));
  require(options.after_trigger && !name_.empty() && in.sees("}"));
}

void CallReader::set_name(std::string name, const CallOptions& options) {
  const auto is_odd = [](unsigned char c) {
    return c <= ' ' || std::string_view("\"\\<>{}").find(c) != std::string_view::npos;
  };
  if (const auto tool = options.tools.find(name); tool != options.tools.end())
    parameters_ = &*tool;
  else
    require(options.any_name && !name.empty() && std::ranges::none_of(name, is_odd));
  name_ = std::move(name);
}

// Members that models add to a JSON call. Any other may be an argument in the wrong place.
void CallReader::skip_label(Cursor& in, const std::string& key) const {
  const bool is_id = key == "id" || key == "tool_call_id";
  require(key == "type" || (is_id && !ArgumentType(*parameters_, key).listed()));
  require(read_json(in) == R"("function")" || is_id);
}

// Prose about calls has "{...}" here.
void CallReader::begin_object(Cursor& in, bool exact) {
  Cursor ahead = in;
  ahead.expect("{");
  if (!ahead.sees("}")) read_key(ahead, exact);
  object_.emplace(exact, parameters_).step(in);
}

// Prose has "(...)" here. An argument without its keyword is a fault of a real call.
void CallReader::begin_keywords(Cursor& in, bool exact) {
  in.expect("(");
  require(exact || !in.sees("..."));
  object_ = JsonReader::of_keywords(exact);
}

std::string CallReader::step(Cursor& in) {
  if (tagged_) {
    const std::string piece = tagged_->step(in);
    done_ = tagged_->done();
    return done_ ? "}" : piece;
  }
  if (in_one_piece_) {
    const std::string json = read_whole_arguments(in);
    in_one_piece_ = false;
    return json.substr(1, json.size() - 2);
  }
  if (object_ && !object_->done()) {
    const std::string piece = object_->step(in);
    return object_->done() ? "" : piece;
  }
  read_end(in);
  done_ = true;
  return "}";
}

// A brace too few or too many is a slip, unless more arguments follow it.
void CallReader::read_end(Cursor& in) const {
  if (syntax_->form == ArgumentForm::kPython) {
    // More arguments show that a quote within a string was taken for its end.
    Cursor ahead = in;
    if (!ahead.accept(",")) return require(in.sees("]") || in.sees("<") || in.only_space_is_left());
    ahead.word("(]=\"'");
    return require(ahead.at_end() || ahead.sees("(") || ahead.sees("]"));
  }
  while (in.accept(",") && !in.sees("}")) {
    require(syntax_->is_one_object());
    skip_label(in, read_key(in, /*exact=*/false));
  }
  bool closed = syntax_->closing.empty();
  while (in.accept("}")) closed = true;
  if (syntax_->closing != "}" && in.accept(syntax_->closing)) closed = true;
  if (!closed)
    require((syntax_->closing != "}" && in.sees(syntax_->opening)) ||
            in.sees(syntax_->terminator) || in.sees(syntax_->trigger) || in.only_space_is_left());
  Cursor ahead = in;
  require(ahead.accept(",") ? ahead.sees("{") : !ahead.accept_here("\""));
  in = ahead;
}

}  // namespace tessera::reply
