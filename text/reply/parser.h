// Divides a reply into reasoning, text and tool calls while it is being written.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/calls.h"
#include "text/reply/syntax.h"

namespace tessera {

struct ReplyPart {
  enum class Kind : uint8_t { kReasoning, kText, kCall };

  Kind kind = Kind::kText;
  std::string text;  // Never empty. A call's is its arguments, as a JSON object.
  std::string name;  // Of the tool called.

  bool operator==(const ReplyPart&) const = default;
};

// Reasoning or text continues a last part of its own kind.
void append_part(std::vector<ReplyPart>& parts, ReplyPart part);

// What to look for. By default nothing: the reply is one text.
struct ReplyFormat {
  ReplySyntax syntax;  // Without `calls` unless the model may make some.
  ReplyStart start = ReplyStart::kAnswer;
  std::shared_ptr<const nlohmann::ordered_json> tools;  // With calls: see read_calls().
  bool parallel_calls = true;                           // False: the first call ends the reply.
  bool calls_after_text = true;     // False: a text that has begun, such as JSON, is left whole.
  bool calls_in_reasoning = false;  // Calls count that end a reply whose reasoning is still open.
};

// The parts add up to the same however the reply is cut. A call is held back until it is complete,
// so that one that is cut off or malformed can come out as the text that it is. White space
// around the reasoning, before a call and after the last is dropped.
class ReplyParser {
 public:
  explicit ReplyParser(ReplyFormat format);

  // What is now certain. If `text` is whole characters, so is each part.
  std::vector<ReplyPart> push(std::string_view text);
  std::vector<ReplyPart> finish();  // At the end: all that was held back.

  bool reasoning() const {
    return state_ >= State::kReasoningStart && state_ <= State::kCallInReasoning;
  }
  bool ended() const { return state_ == State::kEnded; }  // By its only call.
  int calls() const { return calls_; }

 private:
  enum class State : uint8_t {
    kStart,
    kReasoningStart,
    kReasoning,
    kCallInReasoning,
    kAfterReasoning,
    kAnswerStart,  // Where a call may come before any text, or after another call.
    kText,
    kCall,
    kEnded,
  };

  std::vector<ReplyPart> advance();

  // Each returns false if it can do no more until further text has come.
  bool step();
  bool open_reasoning();
  bool skip(std::string_view space, State next);
  bool read_reasoning();
  bool read_call_in_reasoning();
  bool start_answer();
  bool read_text();
  bool read_call();

  bool worth_reading_call() const;
  bool has_just_come(std::string_view tag) const;
  size_t certain_before(std::string_view tag) const;
  void release(ReplyPart::Kind kind, size_t size);
  bool release_calls(CallReading reading);
  bool enter(State state);

  ReplyFormat format_;
  State state_;
  bool finished_ = false;
  std::string held_;
  size_t fresh_ = 0;      // Bytes in the last push.
  size_t last_read_ = 0;  // The size of the held call when it was last found unfinished.
  size_t all_read_ = 0;   // The sum of those sizes.
  int calls_ = 0;
  std::vector<ReplyPart> parts_;
};

}  // namespace tessera
