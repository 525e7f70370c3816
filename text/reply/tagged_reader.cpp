#include "text/reply/tagged_reader.h"

#include <utility>

#include "text/reply/json_reader.h"

namespace tessera::reply {
namespace {

constexpr std::string_view kStringAttribute = " string=";  // DSML's.
constexpr size_t kTellingBytes = 256;  // So much of a value is asked whether it is a string.

}  // namespace

bool TaggedReader::can_start(Cursor in) const {
  return accept_start_tag(in) || in.sees(syntax_->closing) || in.sees(syntax_->terminator);
}

std::string TaggedReader::step(Cursor& in) {
  if (value_) return continue_value(in, *value_);
  if (const std::optional<StartTag> tag = accept_start_tag(in)) return begin_value(in, *tag);
  require(in.accept(syntax_->closing) || ends_call(in));
  done_ = true;
  return {};
}

std::optional<TaggedReader::StartTag> TaggedReader::accept_start_tag(Cursor& in) const {
  const ArgumentTags& tags = syntax_->tags;
  Cursor ahead = in;
  if (!ahead.accept(tags.before_key.substr(0, tags.before_key.find('"')))) return std::nullopt;
  std::string_view key = ahead.word("<>\n");
  if (!ahead.accept_here(">")) return std::nullopt;
  in = ahead;

  StartTag tag;
  const bool has_attributes = tags.before_string != tags.before_json;
  if (const size_t at = key.rfind(kStringAttribute); has_attributes && at != key.npos) {
    const std::string_view word = unquoted(trim_space(key.substr(at + kStringAttribute.size())));
    if (word == "true") tag.form = Form::kString;
    if (word == "false") tag.form = Form::kJson;
    key = key.substr(0, at);
  }
  tag.key = exact_ && !has_attributes ? key : unquoted(trim_space(key));
  return tag;
}

// Either of the tags that close a call may be missing, or both if another call follows.
bool TaggedReader::ends_call(Cursor in) const {
  const bool closed = in.accept(syntax_->closing);
  return in.sees(syntax_->terminator) || in.sees(syntax_->trigger) || in.sees(syntax_->opening) ||
         (closed && in.only_space_is_left());
}

// The same, with no text after it.
bool TaggedReader::ends_calls(Cursor in) const {
  const bool closed = in.accept(syntax_->closing);
  return (in.accept(syntax_->terminator) || closed) &&
         (in.only_space_is_left() || in.sees(syntax_->trigger) || in.sees(syntax_->opening));
}

std::string TaggedReader::begin_value(Cursor& in, const StartTag& tag) {
  const bool on_own_lines = syntax_->tags.before_string.ends_with('\n') && in.accept_here("\n");
  value_ = Value{ArgumentType(*parameters_, tag.key), tag.form, on_own_lines};
  std::string json = keys_.empty() ? "\"" : ",\"";
  keys_.insert(tag.key);
  return json + escaped(tag.key) + (tag.form == Form::kString ? "\":\"" : "\":");
}

// A value lies between its tags exactly, but for a line break that belongs to either.
std::string TaggedReader::continue_value(Cursor& in, Value& value) {
  if (in.peek() != '<' && in.peek() != '\n') return add(in.take_run("<\n"), value);
  const std::string_view line_break = in.accept_here("\n") ? "\n" : "";
  if (in.peek() != '<') return add(line_break, value);

  const bool placed_as_tag = !line_break.empty() || !value.on_own_lines;
  const std::string_view end_tag = syntax_->tags.after_value;
  if (Cursor after = in; after.accept(trim_space(end_tag))) {
    if (exact_ || ends_at_end_tag(after, placed_as_tag, value)) {
      in = after;
      const std::string json = end_tag.starts_with('\n') ? "" : add(line_break, value);
      return json + end_value(value);
    }
  } else if (!exact_ && lacks_end_tag(in, placed_as_tag || value.empty, value)) {
    return end_value(value);
  }
  return add(std::string(line_break) + in.take(), value);
}

// An end tag is the value's own, as in an XML file, unless an argument or the call's end follows.
// One that is placed as a tag and closes nothing in the value is not, so only prose after the call
// may follow it. Anything else may be an argument that lacks its start tag.
bool TaggedReader::ends_at_end_tag(Cursor after, bool placed_as_tag, Value& value) const {
  if (value.open_tags == 0 && (ends_call(after) || accept_start_tag(after))) return true;
  if (placed_as_tag && !value.has_element) {
    require(after.accept(syntax_->closing) && !after.sees("<"));
    return true;
  }
  if (value.open_tags > 0) --value.open_tags;
  value.has_markup = value.has_end_tag = true;
  return false;
}

// It does if the calls end here, or an argument starts that the tool has and the call lacks.
bool TaggedReader::lacks_end_tag(Cursor at, bool placed_as_tag, Value& value) const {
  const std::string_view before_key = syntax_->tags.before_key;
  if (at.sees(before_key.substr(0, before_key.find_first_of("= ")))) value.has_element = true;
  const bool may_end = placed_as_tag && !value.has_markup;
  if (const std::optional<StartTag> tag = accept_start_tag(at)) {
    const bool awaited = !keys_.contains(tag->key) && ArgumentType(*parameters_, tag->key).listed();
    if (may_end && awaited) return true;
    if (placed_as_tag || awaited || value.has_end_tag) ++value.open_tags;
    value.has_markup = true;
    return false;
  }
  if (may_end && ends_calls(at)) return true;
  if (at.sees(syntax_->trigger) || at.sees(syntax_->opening) || at.sees(syntax_->closing) ||
      at.sees(syntax_->terminator))
    value.has_markup = true;
  return false;
}

std::string TaggedReader::add(std::string_view text, Value& value) {
  value.empty = false;
  if (value.form == Form::kString) return escaped(text);
  const bool may_tell = value.form == Form::kBySchema && value.held.size() < kTellingBytes;
  value.held += text;
  if (!may_tell || !value.type.is_string(std::string_view(value.held).substr(0, kTellingBytes)))
    return {};
  value.form = Form::kString;
  return '"' + escaped(std::exchange(value.held, {}));
}

std::string TaggedReader::end_value(const Value& value) {
  std::optional<std::string> json;
  if (value.form == Form::kString) json = "\"";
  if (value.form == Form::kJson) json = repair_json(value.held);
  if (!json) json = value.type.to_json(value.held);
  value_.reset();
  return *json;
}

}  // namespace tessera::reply
