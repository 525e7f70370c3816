#include "server/stopwatch.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace tessera {
namespace {

double ms(Clock::duration span) {
  return static_cast<double>(std::chrono::ceil<std::chrono::microseconds>(span).count()) / 1000;
}

}  // namespace

void Stopwatch::note(const Update& update, int prompt) {
  last_token_ = update.time;
  const Clock::time_point before = std::exchange(last_tokens_[update.choice], update.time);
  if (!update.beginning) {
    ++later_tokens_;
    return metrics_.count_next_token(update.time - before);
  }

  metrics_.count_first_token(*update.beginning, update.time - arrival_);
  if (prefilled_prompts_.insert(prompt).second) prefill_ended_ = update.time;
  if (!beginning_) {
    beginning_ = update.beginning;
    first_token_ = update.time;
  }
  beginning_->admitted = std::min(beginning_->admitted, update.beginning->admitted);
}

Timings Stopwatch::timings() const {
  if (!beginning_) return {};
  return {.first_token_ms = ms(first_token_ - arrival_),
          .queue_ms = ms(beginning_->admitted - beginning_->submitted),
          .prompt_ms = ms(prefill_ended_ - beginning_->admitted),
          .generation_ms = ms(last_token_ - first_token_),
          .later_tokens = later_tokens_};
}

}  // namespace tessera
