// Choosing a token from logits, and its logprobs.
#pragma once

#include <cstdint>
#include <limits>

#include "kernels/device/types.h"

namespace tessera {

inline constexpr int kMaxTopLogprobs = 20;

inline constexpr int kWholeSequence = std::numeric_limits<int>::max();

inline constexpr int kMaxDryTokens = 1 << 16;  // The furthest that DRY looks back.
inline constexpr int kMaxDryMatch = 512;       // A longer repetition counts as this long.
inline constexpr int kMaxBreakerTail = 20;

// DRY ("don't repeat yourself"). If the sequence's last n >= allowed_length tokens also occur
// earlier among its last_n, the token that followed them there loses
// multiplier * base^(n - allowed_length), for the largest such n. The n tokens hold no breaker.
struct DryParams {
  float multiplier = 0;  // 0: off.
  float base = 1.75F;    // At least 1.
  int allowed_length = 2;
  int last_n = 64;  // At most kMaxDryTokens.
};

// A sequence breaker of DRY: a token, and the tokens that must follow it. A token that is a breaker
// by itself is never penalised.
struct DryBreaker {
  Token head = 0;
  uint16_t tail_start = 0;  // In SampleRow::breaker_tails.
  uint16_t tail_length = 0;
};

// How a token is chosen from a row of logits. Scores are formed in this order:
//   1. logit + bias, or -infinity for a token that is not allowed
//   2. for a token among the last repeat_last_n: divided by repeat_penalty if positive, else
//      multiplied by it
//   3. for a token with count c > 0: minus presence_penalty + c * frequency_penalty
//   4. minus DRY's penalty
// Then each of these drops some of the tokens that are left. Ties at a cut stay.
//   5. top_n_sigma: those more than so many standard deviations below the best score
//   6. top_k
//   7. typical_p: on softmax(score), all but the tokens nearest to the expected score that together
//      exceed it
//   8. top_p and min_p, on softmax(score / temperature), or softmax(score) at temperature 0
//   9. XTC, with xtc_probability: on softmax(score), those that reach xtc_threshold, but for the
//      least likely of them
// The winner has the largest score / temperature + gumbel_noise(seed, draw, token). At temperature
// 0 it has the best score, and the lowest id on a tie.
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
  int logprobs = -1;      // Alternatives to report with each logprob; -1: no logprobs.
  float top_n_sigma = 0;  // 0: off.
  float typical_p = 1;
  float xtc_probability = 0;
  float xtc_threshold = 0.1F;
  DryParams dry;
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
  // For DRY, and null without it: the token at position p is history[p % kMaxDryTokens]. The winner
  // is added.
  Token* history = nullptr;
  const DryBreaker* breakers = nullptr;  // Sorted by head, and then by tail_length.
  const Token* breaker_tails = nullptr;
  int breaker_count = 0;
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
  bool filters = false;  // Must be set if a row has_filters(), which takes a GPU more kernels.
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
