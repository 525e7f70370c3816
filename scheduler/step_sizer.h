// Sizes the prefill beside decoding sequences by the time that steps take on this machine.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "runtime/runner.h"

namespace tessera {

// The budget is the runner's, halved until a step is quick enough or halving stops helping.
class StepSizer {
 public:
  // The prefill of a launched step.
  struct Step {
    int tokens = 0;
    std::optional<size_t> halvings;  // Of the budget, if the step filled it beside a decode.
  };

  explicit StepSizer(int busy_step_tokens);

  int busy_step_tokens() const { return most_ >> halvings_; }
  std::optional<double> token_seconds() const;  // Of prefill, once it has been timed.

  Step describe(std::span<const StepSpan> spans) const;
  void add(const Step& step, double seconds);

 private:
  int most_;
  size_t halvings_ = 0;
  std::vector<double> seconds_;  // Of a full step after each number of halvings; 0 if unknown.
  double recent_tokens_ = 0;
  double recent_seconds_ = 0;
};

}  // namespace tessera
