// The request that every dialect of the API comes down to, and its tokens as text.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "scheduler/engine.h"
#include "server/api/line_limits.h"
#include "server/api_error.h"
#include "server/served_model.h"
#include "server/stopwatch.h"
#include "text/reply/parser.h"
#include "text/streaming.h"

namespace tessera {

struct GenerationRequest {
  Request work;
  std::vector<std::string> stop_strings;
  int min_tokens = 0;  // Before them, no stop token is drawn and no stop string counts.
  LineLimits line_limits;
  bool keep_stop_string = false;     // The text then ends with the stop string that ended it.
  bool keep_control_tokens = false;  // The text then has their spellings.
  bool has_prediction = false;       // Even an empty one.
  ReplyFormat format;
  bool reasoning_in_text = false;  // The reasoning is then part of the text, between its tags.
  std::string prompt_field;        // To blame for a prompt that is empty or too long.
};

// A prompt that is too long is still counted up to here, so that a client knows how much to cut.
inline size_t worth_counting(size_t context) { return context + (size_t{1} << 18); }
// `tokens` is absent for a prompt that was too long to be worth counting.
ApiError prompt_too_long(const std::string& field, size_t context,
                         std::optional<size_t> tokens = {});

enum class Ending : uint8_t {
  kEndToken,
  kStopString,
  kLength,
  kCall,  // It has made a call and may make no other, or has made a malformed one.
};

struct Usage {
  int64_t prompt_tokens = 0;  // Each prompt counts once, however many choices it has.
  int64_t cached_tokens = 0;
  int64_t completion_tokens = 0;
  int64_t reasoning_tokens = 0;  // Among those.
  int64_t drafted_tokens = 0;
  int64_t accepted_tokens = 0;  // Among those.
  bool has_prediction = false;
  Timings timings;

  int64_t computed_tokens() const { return prompt_tokens - cached_tokens; }
  double prompt_per_second() const { return per_second(computed_tokens(), timings.prompt_ms); }
  double generated_per_second() const {
    return per_second(timings.later_tokens, timings.generation_ms);
  }
};

// The next part of one choice. A whole reply is the sum of its deltas, so the two cannot differ.
struct Delta {
  int choice = 0;
  bool first = false;
  std::optional<PromptProgress> progress;  // Only in a stream, and with nothing else.
  std::shared_ptr<const std::vector<SampleResult>> prompt_scores;  // See Update.
  std::vector<ReplyPart> parts;      // UTF-8, without control tokens and stop strings.
  std::vector<SampleResult> tokens;  // Only if logprobs were asked for.
  std::vector<Token> token_ids;
  bool reasoning = false;    // Whether the choice is still at it.
  int calls = 0;             // The choice's so far, with those that begin in `parts`.
  bool within_call = false;  // Whether the last of them is unfinished.
  std::optional<Ending> ending;
  std::string stop_string;      // With kStopString.
  std::optional<Usage> totals;  // In the last delta of the whole request.
  std::vector<float> pooled;    // See Update.

  std::string text(ReplyPart::Kind kind = ReplyPart::Kind::kText) const;
  // By its length, or in the middle of a call: clients do not run the last call of such a reply.
  bool cut_off() const { return ending == Ending::kLength || (ending && within_call); }
  std::string_view finish_reason() const;  // In OpenAI's words. It needs an ending.
  void append(Delta later);
};

// A request in the engine. Destroying it cancels what is left.
class Generation {
 public:
  // Throws ApiError.
  Generation(const ServedModel& model, GenerationRequest request, Stopwatch stopwatch);

  // One delta for each token that has come, waiting up to `timeout` for the first.
  // Throws ApiError if a choice has failed.
  std::vector<Delta> next(std::chrono::milliseconds timeout);
  bool done() const { return stream_.done(); }
  Clock::time_point last_news() const { return stopwatch_.last_news(); }
  void note_failure(std::string cause);  // It is logged, so it must not quote the client.

  size_t choices() const { return choices_.size(); }
  Usage usage() const;  // Final once done.
  // The last choice's finish reason, "error" or "shutdown"; until then, "cancelled".
  std::string_view result() const { return result_; }
  const std::string& failure() const { return failure_; }  // With "error".

 private:
  // What a choice's bytes go through, in this order.
  struct Reader {
    Utf8Assembler characters;
    StopMatcher stops;
    ReplyParser parser;
    LineLimits line_limits;
    int tokens = 0;
    bool tag_open = false;  // With reasoning in the text: it awaits its closing tag.
  };

  struct Choice {
    std::unique_ptr<Reader> reader;  // Only while it runs: a request may have thousands.
    bool ended = false;
    int cached_tokens = 0;
  };

  std::optional<Delta> digest(const Update& update);
  void check_outcome(const Outcome& outcome);
  void end_choice(const Update& update, Delta& delta);
  std::string_view visible_bytes(const Update& update) const;
  void read(const Update& update, Reader& reader, Delta& delta) const;
  void move_reasoning_into_text(bool& tag_open, Delta& delta) const;

  const Tokenizer& tokenizer_;
  std::vector<std::string> stop_strings_;
  int min_tokens_;
  LineLimits line_limits_;
  bool keep_stop_string_;
  bool keep_control_tokens_;
  ReplyFormat format_;
  bool reasoning_in_text_;
  int choices_per_prompt_;
  bool logprobs_;
  Usage usage_;
  std::vector<Choice> choices_;
  size_t ended_choices_ = 0;
  std::string_view result_ = "cancelled";
  std::string failure_;
  Stopwatch stopwatch_;
  Stream stream_;
};

}  // namespace tessera
