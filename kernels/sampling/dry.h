// The arithmetic of DryParams, for every device. Tokens are counted back from the sequence's last,
// which is 0.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/sampling/scores.h"

namespace tessera {

// A breaker further back than this cannot shorten a repetition.
inline constexpr int kBreakerReach = kMaxDryMatch + kMaxBreakerTail;

// Filters work on finite scores, of which the lowest stands for a token that is out.
inline constexpr float kDropped = -FLT_MAX;

TESSERA_HOST_DEVICE inline float finite_score(float score) {
  return fminf(fmaxf(score, kDropped), FLT_MAX);
}

class Dry {
 public:
  // `row` is resolved, and has a history.
  TESSERA_HOST_DEVICE explicit Dry(const SampleRow& row) : row_(row) {}

  TESSERA_HOST_DEVICE int window() const {
    const auto length = static_cast<int>(row_.draw);
    return length < row_.dry.last_n ? length : row_.dry.last_n;
  }

  // How many tokens follow the longest breaker that starts at `back`, or -1 if none does.
  TESSERA_HOST_DEVICE int after_breaker(int back) const {
    const Token head = token(back);
    int after = -1;
    for (int i = find(head); i < row_.breaker_count && row_.breakers[i].head == head; ++i) {
      const DryBreaker breaker = row_.breakers[i];
      const Token* tail = row_.breaker_tails + breaker.tail_start;
      int same = 0;
      while (same < breaker.tail_length && same < back && tail[same] == token(back - 1 - same))
        ++same;
      if (same == breaker.tail_length) after = back - same;
    }
    return after;
  }

  // If the last tokens, up to `longest` of them, repeat those `distance` before them, calls
  // lower(token, score) for the token that would go on with that. Its lowest such score counts.
  template <class Lower>
  TESSERA_HOST_DEVICE void penalise(int distance, int longest, const float* logits, int vocab,
                                    Lower lower) const {
    int length = 0;
    while (length < longest && length + distance < window() &&
           token(length) == token(length + distance))
      ++length;
    if (length < row_.dry.allowed_length) return;
    const Token next = token(distance - 1);
    if (next >= vocab || is_breaker(next)) return;  // A drafter may have fewer tokens.
    const auto excess = static_cast<float>(length - row_.dry.allowed_length);
    const float score = finite_score(adjusted_score(row_, next, logits[next]));
    if (score == kDropped) return;
    // However large the penalty, the token must still beat one that is banned.
    lower(next, fmaxf(score - row_.dry.multiplier * powf(row_.dry.base, excess), kDropped / 2));
  }

 private:
  TESSERA_HOST_DEVICE Token token(int back) const {
    if (back < row_.drafts) return row_.chosen[row_.drafts - back];
    return row_.history[(row_.draw - 1 - back) % kMaxDryTokens];
  }

  // The first breaker whose head is not lower.
  TESSERA_HOST_DEVICE int find(Token head) const {
    int first = 0;
    for (int end = row_.breaker_count; first < end;) {
      const int middle = (first + end) / 2;
      if (row_.breakers[middle].head < head)
        first = middle + 1;
      else
        end = middle;
    }
    return first;
  }

  TESSERA_HOST_DEVICE bool is_breaker(Token token) const {
    const int i = find(token);
    return i < row_.breaker_count && row_.breakers[i].head == token &&
           row_.breakers[i].tail_length == 0;
  }

  const SampleRow& row_;
};

}  // namespace tessera
