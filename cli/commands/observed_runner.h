// A Runner that shows its steps' results to a measuring command, on their way to the engine.
#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "runtime/runner.h"

namespace tessera::cli {

class ObservedRunner final : public Runner {
 public:
  struct Options {
    int step_tokens = 0;       // Lowers the runner's own limit, unless it is 0.
    bool keep_logits = false;  // Of scored tokens.
    std::function<void(const StepResult&)> on_step;  // Called on the engine's thread.
  };

  ObservedRunner(Runner& runner, Options options)
      : runner_(runner), options_(std::move(options)), limits_(runner.limits()) {
    if (options_.step_tokens > 0)
      limits_.step_tokens =
          std::min(limits_.step_tokens,
                   std::max({options_.step_tokens, limits_.slots, limits_.chunk_alignment}));
    limits_.busy_step_tokens = std::min(limits_.busy_step_tokens, limits_.step_tokens);
  }

  const RunnerLimits& limits() const override { return limits_; }
  void start(int slot, const Sampling& sampling, KnownTokens known) override {
    runner_.start(slot, sampling, known);
  }
  void restore(int slot, int checkpoint_slot) override { runner_.restore(slot, checkpoint_slot); }
  void sample_deferred(std::span<const DeferredSample> samples) override {
    runner_.sample_deferred(samples);
  }
  bool ready() const override { return runner_.ready(); }

  void launch(std::span<const StepSpan> spans) override {
    std::vector<StepSpan> own(spans.begin(), spans.end());
    for (StepSpan& span : own) span.keep_logits = options_.keep_logits && !span.score.empty();
    runner_.launch(own);
  }

  StepResult collect() override {
    StepResult result = runner_.collect();
    options_.on_step(result);
    return result;
  }

 private:
  Runner& runner_;
  Options options_;
  RunnerLimits limits_;
};

}  // namespace tessera::cli
