// How many drafts each sequence of a step gets, as a pure function of their chances and their cost.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "runtime/runner.h"

namespace tessera {

// The drafts that could follow a sequence's decoded token.
struct DraftOffer {
  int count = 0;
  bool neural = false;  // They take steps of the drafter.
  // The chance that each is accepted, with all before it.
  std::array<float, kMaxDrafts> survival{};

  float expected_tokens() const;
};

// The time of a step with drafts, over that of the same step without.
struct DraftCost {
  float row = 0;
  float drafter_step = 0;

  float of(int rows, int drafter_steps) const {
    return 1 + row * static_cast<float>(rows) + drafter_step * static_cast<float>(drafter_steps);
  }
};

struct DraftPlan {
  std::vector<int> drafts;  // For each offer.
  float speedup = 1;        // As expected, before any limit on a draft's length.
};

// Takes up to `rows` drafts, so that the step yields the most tokens for its time. There is an
// offer, empty or not, for each decoding sequence.
DraftPlan plan_drafts(std::span<const DraftOffer> offers, int rows, DraftCost cost,
                      const RunnerLimits& limits);

}  // namespace tessera
