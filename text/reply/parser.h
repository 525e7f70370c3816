// Divides a reply into reasoning, text and tool calls while it is being written.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/calls.h"
#include "text/reply/code_spans.h"
#include "text/reply/syntax.h"
#include "text/reply/white_space.h"

namespace tessera {

struct ReplyPart {
  enum class Kind : uint8_t { kReasoning, kText, kCall };

  Kind kind = Kind::kText;
  std::string text;         // Never empty. A call's is its arguments, as a JSON object.
  std::string name;         // Of the tool called, in the first piece of a call.
  bool unfinished = false;  // A call's arguments go on, or were cut off.

  bool begins_call() const { return !name.empty(); }
  bool continues(const ReplyPart& last) const { return kind == last.kind && !begins_call(); }
  bool operator==(const ReplyPart&) const = default;
};

// Joins it to the last part if it continues that.
void append_part(std::vector<ReplyPart>& parts, ReplyPart part);

// What to look for. By default nothing: the reply is one text.
struct ReplyFormat {
  ReplySyntax syntax;  // Without `calls` unless the model may make some.
  ReplyStart start = ReplyStart::kAnswer;
  std::shared_ptr<const nlohmann::ordered_json> tools;  // With calls: JSON schemas by name.
  bool parallel_calls = true;                           // False: the first call ends the reply.
  bool calls_after_text = true;     // False: a text that has begun, such as JSON, is left whole.
  bool calls_in_reasoning = false;  // Calls count that end a reply whose reasoning is still open.
  bool unknown_tools = true;        // False: a call to a tool that is not in `tools` is text.
  bool enforced = false;            // A grammar makes the reply, so nothing in it is a slip.
  bool marked_close = false;        // Only a tag that is one token ends the reasoning.
  bool continued = false;  // The reply goes on from the client's words, so its first blank counts.
};

// The parts add up to the same however the reply is cut. A call comes out in pieces from when its
// arguments start, and what is malformed before that is text. If it is cut off or malformed later,
// it stays unfinished and is the last part. One that lacks its trigger is held until what follows
// shows that it is no example. White space around the reasoning, before a call and
// after the last is dropped.
class ReplyParser {
 public:
  explicit ReplyParser(ReplyFormat format);

  // What is now certain. If `text` is whole characters, so is each part.
  std::vector<ReplyPart> push(std::string_view text);
  // At the end: all that was held back. `cut_off` if the model would have gone on.
  std::vector<ReplyPart> finish(bool cut_off = false);

  // With `marked_close`: each token's text, in order, before any of it is pushed.
  void note_token(std::string_view text);

  bool reasoning() const {
    return state_ >= State::kReasoningStart && state_ <= State::kCallInReasoning;
  }
  bool ended() const { return state_ == State::kEnded; }  // By its only call, or a malformed one.
  bool within_call() const { return call_.has_value(); }
  // Whether the reply so far ends with a call, or with what may be the start of one.
  bool ends_with_call() const;
  int calls() const { return calls_; }  // That have begun.

 private:
  enum class State : uint8_t {
    kStart,
    kReasoningStart,
    kReasoning,
    kCallInReasoning,
    kAfterReasoning,
    kText,
    kCallStart,
    kArguments,
    kAfterCall,
    kHeader,   // Of a message in harmony.
    kMessage,  // One that is text.
    kEnded,
  };

  bool worth_reading(size_t fresh) const;
  std::vector<ReplyPart> advance();

  // Each returns false, or throws reply::Undecided, if it can do no more until further text comes.
  bool step();
  bool open_reasoning();
  bool skip(std::string_view space, State next);
  bool read_reasoning();
  bool read_call_in_reasoning();
  bool read_text();
  bool begin_call();
  bool read_arguments();
  bool leave_call();
  bool read_header();
  bool read_message();

  bool pass_close(State next);
  bool accept_terminator(reply::Cursor& in) const;
  bool accept_addressed_call(reply::Cursor& in, std::string_view recipient);
  void start_call(const reply::CallReader& call);
  size_t find_close() const;
  size_t find_call() const;
  size_t certain_before(size_t found, std::string_view tag) const;
  reply::CallReader read_head(reply::Cursor& in, bool triggered) const;
  bool confirm_untriggered(reply::Cursor& in, reply::CallReader call) const;
  void skip_arguments(reply::Cursor& in, reply::CallReader& call) const;
  bool may_be_unknown_tool() const;
  bool in_code() const;
  void settle_cut_off();

  std::string_view held() const { return std::string_view(buffer_).substr(consumed_); }
  std::string_view held_space() const { return held().substr(0, held().find_first_not_of(kSpace)); }
  reply::Cursor cursor(size_t at = 0) const { return {held().substr(at), finished_ && !cut_off_}; }
  size_t place_of(const reply::Cursor& in) const { return held().size() - in.rest().size(); }
  void drop_before(const reply::Cursor& in) { consumed_ = buffer_.size() - in.rest().size(); }
  void release(ReplyPart::Kind kind, size_t size);
  bool enter(State state);

  ReplyFormat format_;
  State state_;
  bool finished_ = false;
  bool cut_off_ = false;
  std::string buffer_;
  size_t consumed_ = 0;         // Of `buffer_`. The rest is held.
  size_t pushed_ = 0;           // Bytes in all.
  size_t noted_ = 0;            // Bytes given to note_token().
  size_t undecided_ = 0;        // How much was held after the last reading.
  std::vector<size_t> closes_;  // Where the noted tokens have the tag that ends the reasoning.
  std::optional<ReplyPart::Kind> last_kind_;
  bool new_message_ = false;    // In harmony. Nothing of it has been released.
  bool text_begun_ = false;     // Since the start, or the last call.
  bool after_trigger_ = false;  // And before its terminator. A missing trigger may be implied.
  reply::CodeSpans code_;
  std::optional<reply::CallReader> call_;
  int calls_ = 0;
  std::vector<ReplyPart> parts_;
};

}  // namespace tessera
