// What goes into the engine, and what comes back.
#pragma once

#include <chrono>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/runner.h"
#include "scheduler/constraints/constraint.h"

namespace tessera {

using Clock = std::chrono::steady_clock;

// Each prompt is continued `choices` times: choice c continues prompts[c / choices], with the seed
// sampling.seed + c % choices, or sampling.seed + c if the prompts do not share seeds.
struct Request {
  std::vector<std::vector<Token>> prompts;
  std::vector<PromptImage> images;  // Ascending, and only with one prompt.
  int choices = 1;
  Sampling sampling;
  bool prompts_share_seeds = true;  // Each prompt then gets what it would get alone.
  // For each choice; may be 0. A choice also ends when it fills the context with its prompt.
  int max_tokens = std::numeric_limits<int>::max();
  int max_length = std::numeric_limits<int>::max();  // A shorter context, which each prompt fits.
  std::vector<Token> stop_tokens;
  std::vector<Token> prediction;  // What the reply may resemble: a text to look up drafts in.
  std::shared_ptr<const Constraint> constraint;  // Optional. Each choice follows a clone.
  int shared_prefix = 0;         // Leading tokens that others may share, such as a system prompt.
  bool starts_turn = false;      // A chat that ends with a user's message, not a tool's result.
  bool score_prompt = false;     // Report the prompts' logprobs. Needs sampling.logprobs >= 0.
  bool report_progress = false;  // With an Update for each chunk of a prompt.
  bool cache_prompt = true;      // False: prefill every token, whatever the prefix cache holds.
  std::string cache_salt;        // Requests share cached prefixes only if their salts are equal.
};

enum class Finish : uint8_t {
  kStop,       // The choice's last token, which comes in the same Update, is a stop token.
  kLength,     // max_tokens, or the end of the context.
  kCancelled,  // By Stream::cancel() or Engine::stop().
  kError,
};

// How a choice ended.
struct Outcome {
  Finish finish = Finish::kStop;
  std::string error;          // With kError. A user may see all of it; a log, only up to any colon.
  int cached_tokens = 0;      // Prompt tokens taken from the prefix cache, and not prefilled.
  int generated_tokens = 0;   // A stop token counts.
  double queue_seconds = 0;   // From submit() until it first had a slot,
  double prompt_seconds = 0;  // from then until its first token,
  double generation_seconds = 0;  // and from then until its end.
};

// How a choice began.
struct Beginning {
  Clock::time_point submitted;
  Clock::time_point admitted;  // When it first had a slot.
  int cached_tokens = 0;
};

// In tokens.
struct PromptProgress {
  int total = 0;
  int cached = 0;
  int processed = 0;          // With those that were cached.
  Clock::duration elapsed{};  // Since the choice first had a slot.
};

// What has happened to one choice. Its fields apply in this order.
struct Update {
  int choice = 0;
  Clock::time_point time;  // At which the engine had the token.
  std::optional<PromptProgress>
      progress;  // Such an Update has nothing else, and comes before all others.
  // In each choice's first other Update, unless it fails or is cancelled before.
  std::optional<Beginning> beginning;
  // Likewise, with score_prompt: entry i scores prompt token i + 1.
  std::shared_ptr<const std::vector<SampleResult>> prompt_scores;
  std::optional<SampleResult> token;
  // With a token: the drafts verified so far, and those of them that are in the reply.
  int drafted_tokens = 0, accepted_tokens = 0;
  std::vector<float> pooled;  // From a model that embeds or ranks: with the outcome, for no tokens.
  std::optional<Outcome> outcome;  // In each choice's last Update, and only there.
};

}  // namespace tessera
