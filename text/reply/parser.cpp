#include "text/reply/parser.h"

#include <algorithm>
#include <utility>

namespace tessera {
namespace {

using Kind = ReplyPart::Kind;
using reply::Cursor;

constexpr size_t kNowhere = std::string_view::npos;
constexpr size_t kShortHold = 256;  // So much held text is read again for every token.
constexpr int kMaxFalseStarts = 32;
constexpr std::string_view kFence = "```";

bool may_start_with(std::string_view text, std::string_view tag) {
  return !tag.empty() && (text.starts_with(tag) || tag.starts_with(text));
}

// Whether all of `text` is calls. They have to be complete, unless the last is cut off.
bool is_only_calls(std::string_view text, ReplyFormat format, bool cut_off) {
  format.start = ReplyStart::kAnswer;
  format.parallel_calls = true;
  ReplyParser parser(std::move(format));
  std::vector<ReplyPart> parts = parser.push(text);
  for (ReplyPart& part : parser.finish(cut_off)) append_part(parts, std::move(part));
  return !parser.ended() && std::ranges::all_of(parts, &ReplyPart::begins_call);
}

}  // namespace

void append_part(std::vector<ReplyPart>& parts, ReplyPart part) {
  if (parts.empty() || !part.continues(parts.back())) return parts.push_back(std::move(part));
  parts.back().text += part.text;
  parts.back().unfinished = part.unfinished;
}

ReplyParser::ReplyParser(ReplyFormat format)
    : format_(std::move(format)),
      state_(format_.start != ReplyStart::kReasoning ? State::kStart
             : format_.continued                     ? State::kReasoning
                                                     : State::kReasoningStart) {}

void ReplyParser::note_token(std::string_view text) {
  if (!format_.marked_close) return;
  if (const size_t at = text.find(format_.syntax.reasoning_close); at != kNowhere)
    closes_.push_back(noted_ + at);
  noted_ += text.size();
}

std::vector<ReplyPart> ReplyParser::push(std::string_view text) {
  buffer_ += text;
  pushed_ += text.size();
  return worth_reading(text.size()) ? advance() : std::vector<ReplyPart>();
}

std::vector<ReplyPart> ReplyParser::finish(bool cut_off) {
  finished_ = true;
  cut_off_ = cut_off;
  return advance();
}

bool ReplyParser::ends_with_call() const {
  if (state_ == State::kArguments) return true;
  return held().size() <= kShortHold &&
         (state_ == State::kCallStart || (calls_ > 0 && !text_begun_ && !ended()));
}

// Reading a long undecided text anew for each token would take quadratic time.
bool ReplyParser::worth_reading(size_t fresh) const {
  if (undecided_ <= kShortHold || held().size() >= 2 * undecided_) return true;
  if (!reasoning()) return false;
  if (format_.marked_close) return find_close() != kNowhere;
  const std::string_view tag = format_.syntax.reasoning_close;
  return held().find(tag, held().size() - fresh - tag.size()) != kNowhere;
}

std::vector<ReplyPart> ReplyParser::advance() {
  try {
    while ((finished_ || !held().empty()) && step()) continue;
  } catch (const reply::Undecided&) {
    if (finished_) settle_cut_off();
  }
  buffer_.erase(0, std::exchange(consumed_, 0));
  undecided_ = buffer_.size();
  return std::exchange(parts_, {});
}

bool ReplyParser::step() {
  switch (state_) {
    case State::kStart: return open_reasoning();
    case State::kReasoningStart: return skip(kSpace, State::kReasoning);
    case State::kReasoning: return read_reasoning();
    case State::kCallInReasoning: return read_call_in_reasoning();
    case State::kAfterReasoning: return skip("\r\n", State::kText);  // Indentation stays.
    case State::kText: return read_text();
    case State::kCallStart: return begin_call();
    case State::kArguments: return read_arguments();
    case State::kAfterCall: return leave_call();
    case State::kHeader: return read_header();
    case State::kMessage: return read_message();
    case State::kEnded: break;
  }
  return false;
}

// Some models reason though the prompt has closed an empty block for them.
bool ReplyParser::open_reasoning() {
  if (format_.syntax.harmony)
    return enter(format_.start == ReplyStart::kAnswer ? State::kMessage : State::kHeader);
  const std::string_view tag = format_.syntax.reasoning_open;
  const std::string_view text = trim_start(held());
  if (tag.empty()) return enter(State::kText);
  if (!text.starts_with(tag)) return (finished_ || !tag.starts_with(text)) && enter(State::kText);
  consumed_ += held().size() - text.size() + tag.size();
  return enter(State::kReasoningStart);
}

bool ReplyParser::skip(std::string_view space, State next) {
  consumed_ += held().size() - trim_start(held(), space).size();
  return !held().empty() && enter(next);
}

bool ReplyParser::read_reasoning() {
  const std::string_view tag = format_.syntax.reasoning_close;
  const std::string_view trigger = format_.calls_in_reasoning ? format_.syntax.calls->trigger : "";
  const auto find_trigger = [&] { return trigger.empty() ? kNowhere : held().find(trigger); };
  release(Kind::kReasoning,
          std::min(certain_before(find_close(), tag), certain_before(find_trigger(), trigger)));
  if (find_trigger() < find_close()) return enter(State::kCallInReasoning);
  return pass_close(format_.syntax.harmony ? State::kHeader : State::kAfterReasoning);
}

bool ReplyParser::pass_close(State next) {
  const size_t at = find_close();
  if (at == kNowhere) return false;
  consumed_ += at + format_.syntax.reasoning_close.size();
  return enter(next);
}

// Only the end of the reasoning or of the reply tells a call from the thought of one.
bool ReplyParser::read_call_in_reasoning() {
  if (const size_t at = find_close(); at != kNowhere) {
    release(Kind::kReasoning, certain_before(at, {}));
    return enter(State::kReasoning);
  }
  if (!finished_) return false;
  const std::string_view trigger = format_.syntax.calls->trigger;
  size_t at = held().find(trigger);
  for (int tries = 0; at != kNowhere && tries < kMaxFalseStarts; ++tries) {
    if (is_only_calls(held().substr(at), format_, cut_off_)) {
      release(Kind::kReasoning, certain_before(at, {}));
      return enter(State::kText);
    }
    at = held().find(trigger, at + 1);
  }
  release(Kind::kReasoning, held().size());
  return false;
}

bool ReplyParser::read_text() {
  const CallSyntax* const syntax = format_.syntax.calls;
  const bool only_first =
      syntax != nullptr && (syntax->trigger.empty() || !format_.calls_after_text);
  if (syntax == nullptr || (only_first && text_begun_)) {
    release(Kind::kText, held().size());
    return false;
  }
  if (only_first && !trim_start(held()).empty()) return enter(State::kCallStart);
  const size_t at = find_call();
  release(Kind::kText, certain_before(at, {}));
  const std::string_view text = trim_start(held());
  const auto has_come = [text](std::string_view tag) {
    return !tag.empty() && text.starts_with(tag);
  };
  return at != kNowhere && (finished_ || has_come(syntax->trigger) || has_come(syntax->opening)) &&
         enter(State::kCallStart);
}

// Where a call may start: at its trigger or, if the model has left that out, at its opening. An
// opening that is no tag is common in prose, so it has to start a line.
size_t ReplyParser::find_call() const {
  const CallSyntax& syntax = *format_.syntax.calls;
  const std::string_view text = held();
  const size_t first = text_begun_ ? kNowhere : text.find_first_not_of(kSpace);
  const bool is_tag = syntax.form == ArgumentForm::kTagged;
  for (size_t at = 0; at < text.size(); ++at) {
    const bool starts_line = at == first || (at > 0 && text[at - 1] == '\n');
    if (may_start_with(text.substr(at), syntax.trigger) ||
        ((starts_line || is_tag) && may_start_with(text.substr(at), syntax.opening)))
      return at;
  }
  return kNowhere;
}

// The held text starts with the white space before the call, which is text if the call turns out to
// be.
bool ReplyParser::begin_call() {
  const std::string_view trigger = format_.syntax.calls->trigger;
  Cursor in = cursor();
  try {
    const bool at_trigger = in.accept(trigger);
    if (at_trigger) in.accept(format_.syntax.calls->list_start);
    const bool triggered = at_trigger || after_trigger_;
    const reply::CallReader call = read_head(in, triggered);
    const size_t head_size = place_of(in);
    const bool confirmed = triggered || trigger.empty() || confirm_untriggered(in, call);
    start_call(call);
    consumed_ += head_size;
    after_trigger_ = !trigger.empty();
    return enter(confirmed ? State::kArguments : State::kEnded);
  } catch (const reply::Malformed&) {
    // What was read is not searched again, which keeps the work linear.
    size_t size = std::max(certain_before(place_of(in), {}), held_space().size() + 1);
    while (size < held().size() && (held()[size] & 0xC0) == 0x80) ++size;  // A whole character.
    release(Kind::kText, size);
    return enter(State::kText);
  }
}

void ReplyParser::start_call(const reply::CallReader& call) {
  parts_.push_back({Kind::kCall, call.first_piece(), call.name(), /*unfinished=*/true});
  last_kind_ = Kind::kCall;
  call_ = call;
  ++calls_;
}

// The less a text looks like a call, the more it takes to be one. Without its trigger it has to
// name a known tool, unless it follows a call, and not be quoted as code.
reply::CallReader ReplyParser::read_head(Cursor& in, bool triggered) const {
  const CallSyntax* syntax = format_.syntax.calls;
  reply::require(triggered || syntax->trigger.empty() ||
                 (!syntax->opening.empty() && !format_.enforced && !in_code()));
  if (triggered && !format_.enforced) {
    if (in.accept(kFence)) in.word(" \r\n{<");  // The name of a language.
    if (const CallSyntax* const other = sibling(*syntax);
        other != nullptr && in.sees(other->opening))
      syntax = other;
  }
  return {
      in,
      *syntax,
      {.tools = *format_.tools,
       .after_trigger = triggered,
       .any_name = (triggered || syntax->trigger.empty() || calls_ > 0) && may_be_unknown_tool(),
       .exact = format_.enforced}};
}

// Calls without a trigger are an example, and so malformed, unless they are complete and the
// terminator follows. If they start a line, a further trigger or the reply's end will do. False if
// the reply is cut off before that shows.
bool ReplyParser::confirm_untriggered(Cursor& in, reply::CallReader call) const {
  const CallSyntax& syntax = *format_.syntax.calls;
  const bool starts_line = !text_begun_ || held_space().find('\n') != kNowhere;
  try {
    skip_arguments(in, call);
    while (in.sees(syntax.opening)) {
      call = {in, syntax, {.tools = *format_.tools, .any_name = may_be_unknown_tool()}};
      skip_arguments(in, call);
    }
    Cursor next = in;
    reply::require(next.sees(syntax.terminator) ||
                   (starts_line && (next.accept(syntax.trigger) ? next.sees(syntax.opening)
                                                                : next.only_space_is_left())));
    return true;
  } catch (const reply::Undecided&) {
    if (!finished_) throw;
    return false;
  }
}

// An example that is left open must not swallow a real call, so it is malformed at a trigger.
void ReplyParser::skip_arguments(Cursor& in, reply::CallReader& call) const {
  const std::string_view trigger = format_.syntax.calls->trigger;
  while (!call.done()) {
    const size_t from = place_of(in) - std::min(place_of(in), trigger.size());
    call.step(in);
    if (const size_t at = held().substr(0, place_of(in)).find(trigger, from); at != kNowhere) {
      in = cursor(at);
      throw reply::Malformed();
    }
  }
}

bool ReplyParser::may_be_unknown_tool() const {
  return format_.unknown_tools && !format_.enforced && !in_code();
}

bool ReplyParser::in_code() const {
  reply::CodeSpans code = code_;
  code.read(held_space());
  return code.inside();
}

bool ReplyParser::read_arguments() {
  reply::CallReader& call = call_.value();
  Cursor in = cursor();
  std::string piece;
  try {
    piece = call.step(in);
  } catch (const reply::Malformed&) {
    return enter(State::kEnded);
  }
  drop_before(in);
  if (!piece.empty()) append_part(parts_, {Kind::kCall, std::move(piece), {}, !call.done()});
  if (!call.done()) return true;
  call_.reset();
  text_begun_ = false;
  return enter(format_.parallel_calls ? State::kAfterCall : State::kEnded);
}

bool ReplyParser::leave_call() {
  if (format_.syntax.harmony) return enter(State::kHeader);
  Cursor in = cursor();
  if (in.only_space_is_left()) return false;
  const bool fenced = after_trigger_ && in.accept(kFence);
  // No tag opens a call in Python's syntax, so the comma has to do.
  const bool listed =
      after_trigger_ && format_.syntax.calls->form == ArgumentForm::kPython && in.accept(",");
  const bool terminated = accept_terminator(in) || (fenced && in.only_space_is_left());
  if (!terminated && !listed) return enter(State::kText);
  drop_before(in);
  if (!terminated) return enter(State::kCallStart);
  after_trigger_ = false;
  return true;
}

// Where it is a bracket and a tag, either may be missing.
bool ReplyParser::accept_terminator(Cursor& in) const {
  const std::string_view terminator = format_.syntax.calls->terminator;
  const size_t gap = terminator.find(' ');
  return in.accept(terminator) ||
         (after_trigger_ && gap != kNowhere &&
          (in.accept(terminator.substr(0, gap)) || in.accept(terminator.substr(gap + 1))));
}

// What is held of a call is dropped. So is a start of one that has half of its trigger or more.
void ReplyParser::settle_cut_off() {
  if (state_ != State::kCallStart || after_trigger_) return;
  const std::string_view trigger = format_.syntax.calls->trigger;
  if (trigger.empty() || !trim_start(held()).starts_with(trigger.substr(0, trigger.size() / 2)))
    release(Kind::kText, held().size());
}

// Where in held() the whole tag is that ends the reasoning.
size_t ReplyParser::find_close() const {
  const std::string_view tag = format_.syntax.reasoning_close;
  if (!format_.marked_close) return held().find(tag);
  const size_t passed = pushed_ - held().size();
  const auto next = std::ranges::lower_bound(closes_, passed);
  return next == closes_.end() || *next + tag.size() > pushed_ ? kNowhere : *next - passed;
}

// How much of held() is neither `tag`, nor white space before it, whatever comes next. `found` is
// where the tag is, if it has come.
size_t ReplyParser::certain_before(size_t found, std::string_view tag) const {
  const std::string_view text = held();
  if (found == kNowhere) {
    if (finished_) return text.size();
    found = text.size() - std::min(text.size(), tag.size());
    while (!tag.starts_with(text.substr(found))) ++found;
  }
  return trim_end(text.substr(0, found)).size();
}

void ReplyParser::release(Kind kind, size_t size) {
  if (size == 0) return;
  std::string text(held().substr(0, size));
  consumed_ += size;
  if (kind == Kind::kText) {
    text_begun_ = true;
    after_trigger_ = false;
    code_.read(text);
  }
  if (std::exchange(new_message_, false) && kind == last_kind_) text.insert(0, "\n\n");
  last_kind_ = kind;
  append_part(parts_, {kind, std::move(text)});
}

bool ReplyParser::enter(State state) {
  state_ = state;
  return true;
}

}  // namespace tessera
