// Learns what drafts cost on this machine, from the times of the steps that are served.
#pragma once

#include <array>
#include <optional>

#include "scheduler/speculation/draft_planner.h"

namespace tessera {

// A step that only decodes.
struct TimedStep {
  int sequences = 0;
  int drafts = 0;
  int drafter_steps = 0;
  double seconds = 0;
};

// A step's time also depends on its contexts, but those hardly change from one step to the next.
// So the costs are fitted to the ratios of consecutive steps, for each power of two of sequences.
class CostModel {
 public:
  explicit CostModel(const Drafting& drafting) : drafting_(drafting) {}

  DraftCost cost(int sequences) const;
  void add(const std::optional<TimedStep>& step);  // Empty for a step that also prefills.

 private:
  // The sums of least squares, for y = row * r + drafter_step * d.
  struct Fit {
    double rr = 0, rd = 0, dd = 0, ry = 0, dy = 0;

    void fade(double kept) { *this = {rr * kept, rd * kept, dd * kept, ry * kept, dy * kept}; }
  };

  Drafting drafting_;
  std::array<Fit, 8> fits_;
  std::optional<TimedStep> last_;
};

}  // namespace tessera
