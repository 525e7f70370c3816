#include "scheduler/speculation/draft_planner.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace tessera {
namespace {

struct Candidate {
  float survival;
  int offer, length;  // It makes that offer's draft so long.
};

// Survival falls along a draft, so in this order each draft grows from its start.
std::vector<Candidate> likeliest_first(std::span<const DraftOffer> offers, float least) {
  std::vector<Candidate> candidates;
  for (int i = 0; i < std::ssize(offers); ++i)
    for (int depth = 0; depth < offers[i].count && offers[i].survival[depth] >= least; ++depth)
      candidates.push_back({offers[i].survival[depth], i, depth + 1});
  std::ranges::stable_sort(candidates, std::greater{}, &Candidate::survival);
  return candidates;
}

}  // namespace

float DraftOffer::expected_tokens() const {
  return std::reduce(survival.begin(), survival.begin() + count);
}

DraftPlan plan_drafts(std::span<const DraftOffer> offers, int rows, DraftCost cost,
                      const RunnerLimits& limits) {
  const Drafting& drafting = limits.drafting;
  const bool fixed = drafting.min_drafts >= limits.max_drafts;
  const std::vector<Candidate> candidates = likeliest_first(offers, drafting.min_probability);
  const int most = std::min(rows, static_cast<int>(candidates.size()));

  DraftPlan plan{std::vector<int>(offers.size())};
  int taken = 0, drafter_steps = 0;
  float gain = 1;
  for (int count = 1; count <= most; ++count) {
    const auto [survival, offer, length] = candidates[count - 1];
    gain += survival / static_cast<float>(offers.size());
    if (offers[offer].neural) drafter_steps = std::max(drafter_steps, drafting.steps_for(length));
    const float speedup = gain / cost.of(count, drafter_steps);
    if (!fixed && speedup <= plan.speedup) continue;
    plan.speedup = fixed ? gain : speedup;
    taken = count;
  }
  for (const Candidate& candidate : std::span(candidates).first(taken))
    plan.drafts[candidate.offer] = candidate.length;
  // A draft that cannot be as long as asked, as before a checkpoint, is still taken whole.
  for (size_t i = 0; i < offers.size(); ++i)
    if (!fixed && plan.drafts[i] < std::min(drafting.min_drafts, offers[i].count))
      plan.drafts[i] = 0;
  return plan;
}

}  // namespace tessera
