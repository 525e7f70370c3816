// A running estimate of how often something succeeds.
#pragma once

namespace tessera {

class Rate {
 public:
  // Until there are trials, the estimate is `prior`.
  float estimate(float prior) const {
    constexpr float kPriorTrials = 3;
    return (successes_ + kPriorTrials * prior) / (trials_ + kPriorTrials);
  }

  void add(bool success) {
    constexpr float kKept = 0.97F;
    fade(kKept);
    successes_ += success ? 1 : 0;
    ++trials_;
  }

  void fade(float kept) {
    successes_ *= kept;
    trials_ *= kept;
  }

 private:
  float successes_ = 0;
  float trials_ = 0;
};

}  // namespace tessera
