// Times one request by the engine's clock, so that a slow client does not change the figures.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>

#include "scheduler/request.h"
#include "server/metrics.h"

namespace tessera {

// All are 0 until the first token.
struct Timings {
  double first_token_ms = 0;  // From the request's arrival.
  double queue_ms = 0;        // Until it first had a slot,
  double prompt_ms = 0;       // from then until each of its prompts had been prefilled,
  double generation_ms = 0;   // and from its first token to its last.
  int64_t later_tokens = 0;   // Decoded in that time: all but each choice's first.
};

inline double per_second(int64_t tokens, double ms) {
  return ms > 0 ? 1000 * static_cast<double>(tokens) / ms : 0;
}

class Stopwatch {
 public:
  explicit Stopwatch(Metrics& metrics) : metrics_(metrics) {}  // The request arrives now.

  // For each Update that is no failure. Its choice continues the prompt with that index.
  void note(const Update& update, int prompt);
  void note_failure() { metrics_.count_failure(); }
  Timings timings() const;
  Clock::time_point last_news() const { return beginning_ ? last_token_ : arrival_; }

 private:
  Metrics& metrics_;
  Clock::time_point arrival_ = Clock::now();
  std::optional<Beginning> beginning_;  // The earliest.
  Clock::time_point first_token_, prefill_ended_, last_token_;
  int64_t later_tokens_ = 0;
  std::set<int> prefilled_prompts_;
  std::map<int, Clock::time_point> last_tokens_;  // By choice.
};

}  // namespace tessera
