// Runs a neural drafter beside the model's last stage.
//
// It *follows* each of the model's passes, so that its cache holds the same tokens. Before a pass
// with drafts it takes a step for each, or one for all, on rows that the pass then overwrites.
#pragma once

#include <span>
#include <vector>

#include "runtime/stage.h"

namespace tessera {

// Only its device's thread uses it, but for plan().
class Drafter {
 public:
  Drafter(const Family& family, const ModelShape& shape, const Stage& target, Stage::Setup setup);
  // `sizes` are the model's, which has `slots`.
  void allocate_cache(CacheTypes types, PoolSizes sizes, int slots);

  struct Plan {
    std::vector<StateCopy> copies;  // See drafts_on_copy().
    std::vector<StepRows> steps;
  };

  // The steps that make the drafts of a decode pass. `slots` are as that pass will find them.
  void plan(std::span<const StepSpan> pass, const RunnerLimits& limits,
            std::vector<SlotHistory> slots, bool pad, Plan& plan) const;

  Stage& stage() { return stage_; }

  // Before and after each pass of the model, whose sampling changes the pending tokens.
  void remember_pending();
  void follow(const StepRows& rows, Tensor hidden);

 private:
  const DrafterRole& role_;
  bool on_copy_;
  int first_copy_ = 0;  // A state slot.
  PendingTokens pending_;
  Buffer remembered_;
  Stage stage_;
};

}  // namespace tessera
