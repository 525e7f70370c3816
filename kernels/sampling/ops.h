// Choosing a token from logits, and its logprobs.
#pragma once

#include <cstdint>
#include <limits>

#include "kernels/device/types.h"

namespace tessera {

inline constexpr int kMaxTopLogprobs = 20;

inline constexpr int kWholeSequence = std::numeric_limits<int>::max();

// How a token is chosen from a row of logits. Scores are formed in this order:
//   1. logit + bias, or -infinity for a token that is not allowed
//   2. for a token among the last repeat_last_n: divided by repeat_penalty if positive, else
//      multiplied by it
//   3. for a token with count c > 0: minus presence_penalty + c * frequency_penalty
//   4. with temperature 0 the best score wins, the lowest id on a tie; otherwise, on
//      softmax(score / temperature): top_k, top_p over what top_k left, min_p. Ties at a cut stay.
//   5. the winner has the largest score / temperature + gumbel_noise(seed, draw, token)
struct SamplingParams {
  float temperature = 0;
  int top_k = 0;  // 0: off.
  float top_p = 1;
  float min_p = 0;
  float repeat_penalty = 1;
  int repeat_last_n = kWholeSequence;  // Of the prompt and the reply.
  float presence_penalty = 0;
  float frequency_penalty = 0;
  uint64_t seed = 0;
  int logprobs = -1;  // Alternatives to report with each logprob; -1: no logprobs.
};

// The settings for one row of logits, with its sequence's state on the device.
struct SampleRow : SamplingParams {
  uint32_t draw = 0;            // The position of the token to be chosen.
  Token forced = -1;            // If not negative, this token is scored and nothing is sampled.
  const float* bias = nullptr;  // Optional [vocab]; -infinity bans a token.
  const uint32_t* allowed = nullptr;  // Optional: bit t % 32 of word t / 32 for each token t.
  int32_t* counts = nullptr;          // Optional [vocab]; the winner's is incremented.
  // Optional [vocab]: 1 + each token's latest position, or 0. The winner's is updated.
  int32_t* last_seen = nullptr;
  Token* chosen = nullptr;      // Optional; receives the winner, for a later EmbedOp.
  int32_t* position = nullptr;  // Optional; receives `draw`.
  // If not negative, the row follows *chosen, which is at *position, and so many of the drafts that
  // lie after it. They give `draw` and count towards the penalties. Only VerifyOp then writes to
  // the sequence's state.
  int drafts = -1;
  bool proposes = false;        // With `drafts`: the winner is the next draft, and goes after them.
  int32_t* accepted = nullptr;  // Optional; receives from VerifyOp how many drafts stood.
};

struct TokenLogprob {
  Token token = 0;
  float logprob = 0;
};

// Logprobs are those of the model's own distribution, before bias, penalties and temperature.
struct SampleResult {
  Token token = 0;
  bool finite = true;     // False if a logit was NaN or infinite; the token is then 0.
  bool rejected = false;  // By VerifyOp.
  float logprob = 0;
  TokenLogprob top[kMaxTopLogprobs];  // Likeliest first, the lowest id on a tie.
};

// One SampleRow and SampleResult for each row of `logits`, which it may overwrite.
struct SampleOp {
  static constexpr const char* kName = "sample";
  Tensor logits;
  const SampleRow* rows = nullptr;
  SampleResult* results = nullptr;
};

// Follows SampleOp. A sequence's rows are consecutive, with 0, 1, 2... drafts. A row is rejected
// unless each of its drafts equals the sample before it. The others' winners are recorded, in
// order.
struct VerifyOp {
  static constexpr const char* kName = "verify";
  const SampleRow* rows = nullptr;
  SampleResult* results = nullptr;
  int count = 0;
};

}  // namespace tessera
