#include "runtime/speculative/drafter.h"

#include <algorithm>
#include <ranges>

namespace tessera {
namespace {

Stage::Setup whole(const ModelShape& shape, Stage::Setup setup) {
  setup.layers = {0, shape.layer_count()};
  setup.exit_layer = shape.last_layer_with_state();
  return setup;
}

}  // namespace

Drafter::Drafter(const Family& family, const ModelShape& shape, const Stage& target,
                 Stage::Setup setup)
    : role_(shape.role),
      on_copy_(drafts_on_copy(shape)),
      pending_(setup.pending),
      remembered_(target.device().allocate(pending_.bytes())),
      stage_(target.device(), family, shape, whole(shape, setup), &target) {}

void Drafter::allocate_cache(CacheTypes types, PoolSizes sizes, int slots) {
  first_copy_ = sizes.states;
  if (on_copy_) sizes.states += slots;
  stage_.allocate_cache(types, sizes, 1);
}

void Drafter::plan(std::span<const StepSpan> pass, const RunnerLimits& limits,
                   std::vector<SlotHistory> slots, bool pad, Plan& plan) const {
  plan.copies.clear();
  const int drafts = std::ranges::max(pass | std::views::transform(&StepSpan::neural_drafts));
  plan.steps.resize(limits.drafting.steps_for(drafts));
  if (role_.block_drafts > 0) return plan.steps.front().assign_blocks(pass, role_, limits, slots);
  for (int depth = 0; StepRows & rows : plan.steps) {
    rows.assign_draft_step(pass, depth, role_, limits, slots, pad);
    for (size_t i = 0; on_copy_ && i < rows.choices.size(); ++i) {
      const int copy = first_copy_ + rows.choices[i].slot;
      if (depth == 0) plan.copies.push_back({copy, rows.spans[i].state});
      rows.spans[i].state = copy;
    }
    ++depth;
  }
}

void Drafter::remember_pending() {
  stage_.device().copy(remembered_.get(), pending_.data(), pending_.bytes());
}

void Drafter::follow(const StepRows& rows, Tensor hidden) {
  stage_.follow(rows, pending_.copy_at(remembered_.get()), hidden);
}

}  // namespace tessera
