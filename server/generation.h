// The request that every dialect of the API comes down to, and its tokens as text.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "scheduler/engine.h"
#include "server/api_error.h"
#include "server/served_model.h"
#include "text/streaming.h"

namespace tessera {

struct GenerationRequest {
  Request work;
  std::vector<std::string> stop_strings;
  std::string prompt_field;  // To blame for a prompt that is empty or too long.
};

// `tokens` is absent for a prompt that was too long to be worth counting.
ApiError prompt_too_long(const std::string& field, size_t context,
                         std::optional<size_t> tokens = {});

enum class Ending : uint8_t { kEndToken, kStopString, kLength };

// The next part of one choice. A whole reply is the sum of its deltas, so the two cannot differ.
struct Delta {
  int choice = 0;
  bool first = false;
  std::shared_ptr<const std::vector<SampleResult>> prompt_scores;  // See Update.
  std::string text;                  // UTF-8, without control tokens and stop strings.
  std::vector<SampleResult> tokens;  // Only if logprobs were asked for.
  std::optional<Ending> ending;

  void append(Delta later);
};

struct Usage {
  int64_t prompt_tokens = 0;  // Each prompt counts once, however many choices it has.
  int64_t cached_tokens = 0;
  int64_t completion_tokens = 0;
};

// A request in the engine. Destroying it cancels what is left.
class Generation {
 public:
  Generation(const ServedModel& model, GenerationRequest request);  // Throws ApiError.

  // One delta for each token that has come, waiting up to `timeout` for the first.
  // Throws ApiError if a choice has failed.
  std::vector<Delta> next(std::chrono::milliseconds timeout);
  bool done() const { return stream_.done(); }

  size_t choices() const { return choices_.size(); }
  Usage usage() const;  // Once done.

 private:
  struct Choice {
    Utf8Assembler characters;
    std::optional<StopMatcher> stops;  // Only while it runs: a request may have thousands.
    bool ended = false;
    int cached_tokens = 0;
  };

  std::optional<Delta> digest(const Update& update);

  const Tokenizer& tokenizer_;
  std::vector<std::string> stop_strings_;
  int choices_per_prompt_;
  bool logprobs_;
  Usage usage_;
  std::vector<Choice> choices_;
  Stream stream_;
};

}  // namespace tessera
