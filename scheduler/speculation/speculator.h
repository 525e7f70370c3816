// Decides where each sequence's drafts come from, and how likely they are to be accepted.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "scheduler/speculation/cost_model.h"
#include "scheduler/speculation/lookup.h"

namespace tessera {

struct Sequence;

// One sequence's share.
struct DraftState {
  std::optional<Lookup> lookup;             // From its first offer on.
  std::array<Rate, kMaxDrafts> acceptance;  // Of the drafter's drafts, if those before stand.
  Rate rare_tokens;                         // In the reply: those past Drafting::frequent_tokens.
  std::vector<Token> guess;                 // Behind its latest offer, as StepSpan::guess.
  bool neural = false;                      // That offer was the drafter's.

  // Every rare token ends a round, which soon outweighs the time that leaving them out saves.
  bool keeps_to_frequent() const { return rare_tokens.estimate(0) < 0.05F; }
};

class Speculator {
 public:
  explicit Speculator(const RunnerLimits& limits) : limits_(limits), costs_(limits.drafting) {}

  // The best of the drafter's, the lookup's and the grammar's, for a step with so many `decodes`.
  DraftOffer offer(Sequence& seq, int decodes) const;
  // What became of a span that sampled. `drafts` counts only the drafter's.
  void observe(Sequence& seq, int drafts, int accepted);
  void add_token(Sequence& seq, Token token) const;  // To its reply.

  CostModel& costs() { return costs_; }

 private:
  DraftOffer from_drafter(const Sequence& seq, int most) const;

  const RunnerLimits limits_;
  CostModel costs_;
  Rate typical_;  // Of all sequences' first drafts from the drafter: what a new one expects.
};

}  // namespace tessera
