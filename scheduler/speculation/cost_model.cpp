#include "scheduler/speculation/cost_model.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace tessera {
namespace {

// The first guess counts as much as one pair of steps that differ by one draft.
constexpr double kPriorWeight = 1;
constexpr double kKeptAfterPair = 0.9;
// A cost that was overrated stops all drafts, and so all learning, until it has faded.
constexpr double kKeptAfterStep = 0.998;
constexpr double kMaxSurprise = 1.5;  // A ratio further from the expected one is a stall.

template <class Fits>
auto& fit_for(Fits& fits, int sequences) {
  const size_t power = std::bit_width(static_cast<unsigned>(sequences - 1));
  return fits[std::min(power, fits.size() - 1)];
}

}  // namespace

DraftCost CostModel::cost(int sequences) const {
  if (drafting_.row_cost == 0) return {};
  const double row = 1 / (1.0 / drafting_.row_cost + sequences - 1);
  const double step = drafting_.step_cost;
  const Fit& fit = fit_for(fits_, sequences);
  const double rr = fit.rr + kPriorWeight, ry = fit.ry + kPriorWeight * row;
  const double dd = fit.dd + kPriorWeight, dy = fit.dy + kPriorWeight * step;
  const double determinant = rr * dd - fit.rd * fit.rd;
  return {static_cast<float>(std::max((ry * dd - dy * fit.rd) / determinant, row / 8)),
          static_cast<float>(std::max((dy * rr - ry * fit.rd) / determinant, step / 2))};
}

void CostModel::add(const std::optional<TimedStep>& step) {
  const std::optional<TimedStep> last = std::exchange(last_, step);
  if (!step || !last || step->sequences != last->sequences || last->seconds <= 0) return;
  Fit& fit = fit_for(fits_, step->sequences);
  fit.fade(kKeptAfterStep);
  if (step->drafts == last->drafts && step->drafter_steps == last->drafter_steps) return;

  // Both times in steps without drafts: after * cost.of(last) should equal before * cost.of(step).
  const DraftCost known = cost(step->sequences);
  const double before = known.of(last->drafts, last->drafter_steps);
  const double expected = known.of(step->drafts, step->drafter_steps);
  const double after = std::clamp(before * step->seconds / last->seconds, expected / kMaxSurprise,
                                  expected * kMaxSurprise);
  const double r = before * step->drafts - after * last->drafts;
  const double d = before * step->drafter_steps - after * last->drafter_steps;
  const double y = after - before;
  fit.fade(kKeptAfterPair);
  fit = {fit.rr + r * r, fit.rd + r * d, fit.dd + d * d, fit.ry + r * y, fit.dy + d * y};
}

}  // namespace tessera
