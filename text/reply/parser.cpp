#include "text/reply/parser.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "text/reply/white_space.h"

namespace tessera {
namespace {

using Kind = ReplyPart::Kind;
using Status = CallReading::Status;

constexpr size_t kNowhere = std::string_view::npos;
constexpr size_t kLongBlank = 64;  // More white space than any tag holds.
constexpr size_t kMostRereads = 32;

// The last word of a call, or of a block of calls.
std::string_view closing_tag(const CallSyntax& syntax) {
  const std::string_view end =
      syntax.after_calls.empty() ? syntax.after_arguments : syntax.after_calls;
  return end.substr(end.find_last_of(kSpace) + 1);
}

// The complete calls that end `text`, if any, with the white space around them.
CallReading read_final_calls(std::string_view text, const ReplyFormat& format) {
  const CallSyntax& syntax = *format.syntax.calls;
  std::vector<ToolCall> calls;
  size_t start = text.find(syntax.trigger);
  for (size_t at = start, faults = 0; start != kNowhere && faults < kMostRereads;) {
    CallReading reading = read_calls(text.substr(at), syntax, *format.tools);
    if (reading.status != Status::kComplete) {
      ++faults;
      calls.clear();
      start = at = text.find(syntax.trigger, at + 1);
      continue;
    }
    std::ranges::move(reading.calls, std::back_inserter(calls));
    at = text.find_first_not_of(kSpace, at + reading.size);
    if (at == kNowhere)
      return {.calls = std::move(calls),
              .size = text.size() - trim_end(text.substr(0, start)).size()};
  }
  return {};
}

}  // namespace

void append_part(std::vector<ReplyPart>& parts, ReplyPart part) {
  if (part.kind != Kind::kCall && !parts.empty() && parts.back().kind == part.kind)
    parts.back().text += part.text;
  else
    parts.push_back(std::move(part));
}

ReplyParser::ReplyParser(ReplyFormat format)
    : format_(std::move(format)),
      state_(format_.start == ReplyStart::kReasoning ? State::kReasoningStart : State::kStart) {}

std::vector<ReplyPart> ReplyParser::push(std::string_view text) {
  held_ += text;
  fresh_ = text.size();
  // More white space after a long run of it decides nothing, so the run is not searched again.
  if (const size_t tail = fresh_ + kLongBlank;
      held_.size() > tail &&
      trim_start(std::string_view(held_).substr(held_.size() - tail)).empty())
    return {};
  return advance();
}

std::vector<ReplyPart> ReplyParser::finish() {
  finished_ = true;
  return advance();
}

std::vector<ReplyPart> ReplyParser::advance() {
  while (!held_.empty() && step()) continue;
  return std::exchange(parts_, {});
}

bool ReplyParser::step() {
  switch (state_) {
    case State::kStart: return open_reasoning();
    case State::kReasoningStart: return skip(kSpace, State::kReasoning);
    case State::kReasoning: return read_reasoning();
    case State::kCallInReasoning: return read_call_in_reasoning();
    case State::kAfterReasoning: return skip("\r\n", State::kAnswerStart);  // Indentation stays.
    case State::kAnswerStart: return start_answer();
    case State::kText: return read_text();
    case State::kCall: return read_call();
    case State::kEnded: break;
  }
  return false;
}

// Some models reason though the prompt has closed an empty block for them.
bool ReplyParser::open_reasoning() {
  const std::string_view tag = format_.syntax.reasoning_open;
  const std::string_view text = trim_start(held_);
  if (tag.empty()) return enter(State::kAnswerStart);
  if (!text.starts_with(tag))
    return (finished_ || !tag.starts_with(text)) && enter(State::kAnswerStart);
  held_.erase(0, held_.size() - text.size() + tag.size());
  return enter(State::kReasoningStart);
}

bool ReplyParser::skip(std::string_view space, State next) {
  held_.erase(0, held_.find_first_not_of(space));
  return !held_.empty() && enter(next);
}

bool ReplyParser::read_reasoning() {
  const std::string_view tag = format_.syntax.reasoning_close;
  const std::string_view trigger = format_.calls_in_reasoning ? format_.syntax.calls->trigger : tag;
  release(Kind::kReasoning, std::min(certain_before(tag), certain_before(trigger)));
  const size_t at = held_.find(tag);
  if (held_.find(trigger) < at) return enter(State::kCallInReasoning);
  if (at == kNowhere) return false;
  held_.erase(0, at + tag.size());
  return enter(State::kAfterReasoning);
}

// Only the end of the reasoning or of the reply tells a call from the thought of one.
bool ReplyParser::read_call_in_reasoning() {
  if (const std::string_view tag = format_.syntax.reasoning_close; has_just_come(tag)) {
    release(Kind::kReasoning, certain_before(tag));
    return enter(State::kReasoning);
  }
  if (!finished_) return false;
  CallReading reading = read_final_calls(held_, format_);
  release(Kind::kReasoning, held_.size() - reading.size);
  return !held_.empty() && release_calls(std::move(reading));
}

bool ReplyParser::start_answer() {
  if (format_.syntax.calls == nullptr) return enter(State::kText);
  const std::string_view trigger = format_.syntax.calls->trigger;
  const std::string_view tag = trigger.empty() ? "{" : trigger;
  const std::string_view text = trim_start(held_);
  if (text.starts_with(tag)) return enter(State::kCall);
  if (tag.starts_with(text) && !finished_) return false;
  if (calls_ > 0 && text.empty()) held_.clear();
  return enter(State::kText);
}

bool ReplyParser::read_text() {
  const CallSyntax* const syntax = format_.syntax.calls;
  if (syntax == nullptr || syntax->trigger.empty() || !format_.calls_after_text) {
    release(Kind::kText, held_.size());
    return false;
  }
  release(Kind::kText, certain_before(syntax->trigger));
  return held_.find(syntax->trigger) != kNowhere && enter(State::kCall);
}

// `held_` starts with the white space before the call, which is text if the call turns out to be.
bool ReplyParser::read_call() {
  if (!worth_reading_call()) return false;
  const CallSyntax& syntax = *format_.syntax.calls;
  CallReading reading = read_calls(held_, syntax, *format_.tools);
  if (reading.status == Status::kComplete && syntax.trigger.empty()) {
    if (held_.find_first_not_of(kSpace, reading.size) != kNowhere)
      reading.status = Status::kMalformed;
    else if (!finished_)
      reading.status = Status::kUnfinished;
  }

  if (reading.status == Status::kUnfinished) {
    last_read_ = held_.size();
    all_read_ += last_read_;
    if (finished_) release(Kind::kText, held_.size());
    return false;
  }
  last_read_ = all_read_ = 0;
  if (reading.status == Status::kMalformed) {
    release(Kind::kText, held_.find(syntax.trigger) + syntax.trigger.size());
    return enter(State::kText);
  }
  return release_calls(std::move(reading));
}

bool ReplyParser::release_calls(CallReading reading) {
  held_.erase(0, reading.size);
  for (ToolCall& call : reading.calls) {
    parts_.push_back({Kind::kCall, std::move(call.arguments), std::move(call.name)});
    ++calls_;
    if (!format_.parallel_calls) return enter(State::kEnded);
  }
  return enter(State::kAnswerStart);
}

// Reading a long call anew for each token would take quadratic time. It can only be completed by
// its closing tag, and a fault in it may be noticed late.
bool ReplyParser::worth_reading_call() const {
  if (finished_ || held_.size() >= 2 * last_read_) return true;
  if (all_read_ > kMostRereads * held_.size()) return false;  // Its text is full of that tag.
  const CallSyntax& syntax = *format_.syntax.calls;
  return !syntax.trigger.empty() && has_just_come(closing_tag(syntax));
}

bool ReplyParser::has_just_come(std::string_view tag) const {
  const size_t from = held_.size() - std::min(held_.size(), fresh_ + tag.size() - 1);
  return held_.find(tag, from) != kNowhere;
}

// How much of `held_` is neither `tag`, nor white space before it, whatever comes next.
size_t ReplyParser::certain_before(std::string_view tag) const {
  const std::string_view text = held_;
  size_t at = text.find(tag);
  if (at == kNowhere) {
    if (finished_) return text.size();
    at = text.size() - std::min(text.size(), tag.size());
    while (!tag.starts_with(text.substr(at))) ++at;
  }
  return trim_end(text.substr(0, at)).size();
}

void ReplyParser::release(Kind kind, size_t size) {
  if (size == 0) return;
  append_part(parts_, {kind, held_.substr(0, size)});
  held_.erase(0, size);
}

bool ReplyParser::enter(State state) {
  state_ = state;
  return true;
}

}  // namespace tessera
