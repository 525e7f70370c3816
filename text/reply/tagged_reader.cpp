#include "text/reply/tagged_reader.h"

#include <algorithm>

#include "text/reply/json_reader.h"

namespace tessera::reply {
namespace {

constexpr std::string_view kStringAttribute = " string=";  // DSML's.
constexpr std::string_view kNameAttribute = "name=";
constexpr std::string_view kStem = "param";  // What is left of a misspelt end tag.
constexpr std::string_view kNameEnds = " \t\r\n<>";
constexpr size_t kTellingBytes = 256;   // So much of a value is asked whether it is a string.
constexpr int kMaxArgumentsAhead = 32;  // Keeps the work linear where no value has its end tag.

bool contains(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

}  // namespace

bool TaggedReader::can_start(Cursor in) const {
  return accept_start_tag(in) || in.sees(syntax_->closing) || in.sees(syntax_->terminator);
}

std::string TaggedReader::step(Cursor& in) {
  if (value_) return value_->in_cdata ? continue_cdata(in, *value_) : continue_value(in, *value_);
  if (const std::optional<StartTag> tag = accept_start_tag(in)) return begin_value(in, *tag);
  require(in.accept(syntax_->closing) || ends_call(in));
  done_ = true;
  return {};
}

// Whether the tool has that argument and the call lacks it.
bool TaggedReader::awaits(const std::string& key) const {
  return !keys_.contains(key) && ArgumentType(*parameters_, key).listed();
}

// A start tag as far as its name goes.
std::string_view TaggedReader::element() const {
  const std::string_view before_key = syntax_->tags.before_key;
  return before_key.substr(0, before_key.find_first_of("= "));
}

std::optional<TaggedReader::StartTag> TaggedReader::accept_start_tag(Cursor& in) const {
  const ArgumentTags& tags = syntax_->tags;
  Cursor ahead = in;
  const bool usual = ahead.accept(tags.before_key.substr(0, tags.before_key.find('"')));
  if (!usual && (exact_ || !ahead.accept(element()) || !ahead.accept(kNameAttribute)))
    return std::nullopt;
  std::string_view key = ahead.word("<>\n");
  if (const std::string_view between = tags.before_string; between.starts_with('<')) {
    // The key is an element of its own, and the value's start tag follows.
    const size_t second = between.rfind('<');
    if (!ahead.accept(trim_end(between.substr(0, second))) || !ahead.accept(between.substr(second)))
      return std::nullopt;
  } else if (!ahead.accept_here(">")) {
    return std::nullopt;
  }

  StartTag tag;
  const bool has_attributes = tags.before_string != tags.before_json;
  if (const size_t at = key.rfind(kStringAttribute); has_attributes && at != key.npos) {
    const std::string_view word = unquoted(trim_space(key.substr(at + kStringAttribute.size())));
    if (word == "true") tag.form = Form::kString;
    if (word == "false") tag.form = Form::kJson;
    key = key.substr(0, at);
  }
  tag.key = exact_ && !tags.before_key.ends_with('"') ? key : unquoted(trim_space(key));
  if (!usual && !awaits(tag.key)) return std::nullopt;  // XML files have such elements too.
  in = ahead;
  return tag;
}

// As what is left of a start tag does, such as "count>" or "<count>".
bool TaggedReader::names_argument(Cursor in) const {
  in.skip_space();
  const std::string_view word = in.word(">\n");
  return std::ranges::count(word, ' ') <= 1 &&
         awaits(std::string(unquoted(word.substr(word.find_last_of("<= ") + 1))));
}

// After a start tag: a value on lines of its own, or one that ends on this line. Otherwise the tag
// may be one that the text only mentions.
bool TaggedReader::value_follows(Cursor in) const {
  const std::string_view end_tag = trim_space(syntax_->tags.after_value);
  const std::string_view line = trim_space(in.word("\n"));
  return line.empty() ? !(in.accept_here("\n") && in.accept_here(end_tag))
                      : contains(line, end_tag);
}

// After a complete argument, the tags that close a call may be missing.
bool TaggedReader::ends_call(Cursor in) const {
  in.accept(syntax_->closing);
  return in.sees(syntax_->terminator) || in.sees(syntax_->trigger) || in.sees(syntax_->opening) ||
         in.only_space_is_left();
}

// Within a value it takes both of those tags, or one in its usual place with no text after it.
bool TaggedReader::closes_call(Cursor in, bool placed_as_tag) const {
  const bool closed = in.accept(syntax_->closing);
  const bool terminated = in.accept(syntax_->terminator);
  return (closed && terminated) || ((closed || terminated) && placed_as_tag && ends_call(in));
}

// Whether the reply goes on to an end tag that no later argument needs. That one is then the open
// value's, which has not slipped but holds markup.
bool TaggedReader::spare_end_tag_follows(Cursor in, bool within_call) const {
  for (int starts = 0, ends = 0; starts < kMaxArgumentsAhead; in.take()) {
    in.take_run("<");
    if (in.at_end()) break;
    if (in.sees(syntax_->opening)) within_call = true;
    if (within_call && in.sees(element())) ++starts;
    if (in.sees(trim_space(syntax_->tags.after_value)) && ++ends > starts) return true;
  }
  return false;
}

std::string TaggedReader::begin_value(Cursor& in, const StartTag& tag) {
  const bool has_lines = syntax_->tags.before_string.ends_with('\n');
  const bool crlf = has_lines && !exact_ && in.accept_here("\r\n");
  const bool on_own_lines = crlf || (has_lines && in.accept_here("\n"));
  const bool cdata = syntax_->tags.cdata && in.accept_here(kCdataOpen);
  const Form form = cdata ? Form::kString : tag.form;
  value_ = Value{tag.key, ArgumentType(*parameters_, tag.key), form, on_own_lines, crlf};
  value_->in_cdata = cdata;
  std::string json = keys_.empty() ? "\"" : ",\"";
  keys_.insert(tag.key);
  return json + escaped(tag.key) + (form == Form::kString ? "\":\"" : "\":");
}

// A value lies between its tags exactly, but for a line break that belongs to either.
std::string TaggedReader::continue_value(Cursor& in, Value& value) {
  std::string_view line_break = value.crlf && in.accept_here("\r\n") ? "\r\n" : "";
  if (line_break.empty() && in.accept_here("\n")) line_break = "\n";
  if (line_break.empty() && in.peek() != '<') {
    const std::string first(1, in.take());
    return add(first + std::string(in.take_run("<\r\n")), value);
  }
  if (in.peek() != '<') return add(line_break, value);

  const std::string_view end_tag = syntax_->tags.after_value;
  Cursor after = in;
  const bool at_end_tag = after.accept(trim_space(end_tag));
  const bool placed_as_tag = !line_break.empty() || !value.on_own_lines;
  if (at_end_tag ? exact_ || ends_at_end_tag(after, placed_as_tag, value)
                 : !exact_ && ends_at_misspelt_tag(after, value)) {
    in = after;
    const std::string json = end_tag.starts_with('\n') ? "" : add(line_break, value);
    return json + end_value(value);
  }
  if (exact_ || at_end_tag) return add(std::string(line_break) + in.take(), value);

  Cursor tag = in;
  tag.take();
  const std::string_view name = tag.word(kNameEnds);
  const bool opens_element = in.sees(element());
  if (lacks_end_tag(in, !line_break.empty(), value)) {
    require(!ends_in_stray_tag(value));
    return end_value(value);
  }
  value.opened.emplace(name);
  if (opens_element) ++value.open_elements;
  return add(std::string(line_break) + in.take(), value);
}

// Templates leave "]]>" in a value as it is, so only the end tag shows that the section has ended.
std::string TaggedReader::continue_cdata(Cursor& in, Value& value) {
  if (Cursor after = in;
      after.accept_here(kCdataClose) && after.accept(syntax_->tags.after_value)) {
    in = after;
    return end_value(value);
  }
  const std::string first(1, in.take());
  return add(first + std::string(in.take_run("]")), value);
}

// An end tag is the value's own, as in an XML file, unless an argument or the call's end follows.
// One that closes nothing in the value and is written as an argument's is not, so only prose after
// the call may follow it. Anything else may be an argument whose start tag is missing or damaged.
bool TaggedReader::ends_at_end_tag(Cursor after, bool placed_as_tag, Value& value) const {
  const bool closes_nothing = value.open_elements == 0;
  if (value.open_arguments == 0 && (placed_as_tag || closes_nothing)) {
    if (Cursor next = after; accept_start_tag(next)) return true;
    if (ends_call(after) && (placed_as_tag || !spare_end_tag_follows(after, /*within_call=*/false)))
      return true;
  }
  const bool attached = !value.text.empty() && !is_space(value.text.back());
  if (closes_nothing &&
      (placed_as_tag || (attached && after.peek() == '\n') || names_argument(after))) {
    require(placed_as_tag && after.accept(syntax_->closing) && !after.sees("<"));
    return true;
  }
  if (value.open_arguments > 0) --value.open_arguments;
  if (value.open_elements > 0) --value.open_elements;
  value.has_markup = value.has_end_tag = true;
  return false;
}

// Such as "</param>", "</parameter" or the key's "</path>".
bool TaggedReader::ends_at_misspelt_tag(Cursor& in, Value& value) const {
  if (value.has_markup || !in.accept_here("</")) return false;
  const std::string_view name = in.word(kNameEnds);
  if ((name != value.key && !contains(name, kStem)) || value.opened.contains(name)) return false;
  in.accept(">");
  Cursor next = in;
  const bool argument_follows = accept_start_tag(next).has_value();
  if (!argument_follows && !ends_call(in))
    require(!names_argument(in));
  else if (!spare_end_tag_follows(in, argument_follows))
    return true;
  value.has_markup = true;
  return false;
}

// It does if the call closes here or a new argument starts, and the end tag never comes.
bool TaggedReader::lacks_end_tag(Cursor at, bool after_line_break, Value& value) const {
  const bool placed_as_tag = after_line_break || !value.on_own_lines || value.text.empty();
  Cursor after = at;
  if (const std::optional<StartTag> tag = accept_start_tag(after)) {
    const bool has_value = !value.on_own_lines || value_follows(after);
    const bool is_new = awaits(tag->key) || (after_line_break && !keys_.contains(tag->key));
    if (!value.has_markup && placed_as_tag && has_value && is_new &&
        !spare_end_tag_follows(at, /*within_call=*/true))
      return true;
    if (placed_as_tag || (has_value && (is_new || value.has_end_tag))) ++value.open_arguments;
    value.has_markup = true;
    return false;
  }
  if (!value.has_markup && closes_call(at, placed_as_tag) &&
      !spare_end_tag_follows(at, /*within_call=*/false))
    return true;
  if (at.sees(syntax_->trigger) || at.sees(syntax_->opening) || at.sees(syntax_->closing) ||
      at.sees(syntax_->terminator))
    value.has_markup = true;
  return false;
}

// Where the end tag is missing, that one may have been meant for it.
bool TaggedReader::ends_in_stray_tag(const Value& value) {
  const std::string_view text = trim_end(value.text);
  const std::string_view word = text.substr(text.find_last_of(kSpace) + 1);
  const size_t at = word.rfind("</");
  if (at == word.npos) return contains(word, kStem) && word.find_first_of("<>") != word.npos;
  const std::string_view name = word.substr(at + 2);
  return !value.opened.contains(name.substr(0, name.find('>')));
}

std::string TaggedReader::add(std::string_view text, Value& value) {
  const bool may_tell = value.form == Form::kBySchema && value.text.size() < kTellingBytes;
  value.text += text;
  if (value.form == Form::kString) return escaped(text);
  if (!may_tell || !value.type.is_string(std::string_view(value.text).substr(0, kTellingBytes)))
    return {};
  value.form = Form::kString;
  return '"' + escaped(value.text);
}

std::string TaggedReader::end_value(const Value& value) {
  std::optional<std::string> json;
  if (value.form == Form::kString) json = "\"";
  if (value.form == Form::kJson) json = repair_json(value.text);
  if (!json) json = value.type.to_json(value.text);
  value_.reset();
  return *json;
}

}  // namespace tessera::reply
