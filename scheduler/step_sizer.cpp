#include "scheduler/step_sizer.h"

#include <algorithm>

namespace tessera {
namespace {

constexpr double kLongestStep = 0.2;  // Seconds.
constexpr int kFewestTokens = 128;    // A GEMM of fewer rows is hardly quicker.
// Half the tokens must take less than this share of the time. They do not if a step's cost is
// mostly fixed, as when weights are streamed to the GPU.
constexpr double kUsefulHalving = 0.75;
constexpr double kNewWeight = 0.25;

}  // namespace

StepSizer::StepSizer(int busy_step_tokens) : most_(busy_step_tokens), seconds_(1) {
  while (most_ >> seconds_.size() >= kFewestTokens) seconds_.push_back(0);
}

std::optional<double> StepSizer::token_seconds() const {
  return recent_seconds_ > 0 ? std::optional(recent_seconds_ / recent_tokens_) : std::nullopt;
}

StepSizer::Step StepSizer::describe(std::span<const StepSpan> spans) const {
  Step step;
  for (const StepSpan& span : spans)
    if (span.phase == Phase::kPrefill) step.tokens += static_cast<int>(span.tokens.size());
  // Decodes come first, and only a full step ends within a prompt.
  if (spans.front().phase == Phase::kDecode && step.tokens > 0 && !spans.back().sample)
    step.halvings = halvings_;
  return step;
}

void StepSizer::add(const Step& step, double seconds) {
  if (step.tokens >= kFewestTokens) {
    recent_tokens_ += kNewWeight * (step.tokens - recent_tokens_);
    recent_seconds_ += kNewWeight * (seconds - recent_seconds_);
  }
  if (!step.halvings) return;
  double& own = seconds_[*step.halvings];
  own += (own > 0 ? kNewWeight : 1) * (seconds - own);
  // Twice the tokens take at most twice the time. So the budget recovers from a slow spell.
  for (size_t i = *step.halvings; i > 0; --i)
    seconds_[i - 1] = std::min(seconds_[i - 1], 2 * seconds_[i]);

  halvings_ = 0;
  while (halvings_ + 1 < seconds_.size() && seconds_[halvings_] > kLongestStep &&
         seconds_[halvings_ + 1] < kUsefulHalving * seconds_[halvings_])
    ++halvings_;
}

}  // namespace tessera
