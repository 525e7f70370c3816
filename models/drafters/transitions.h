// Scores a block's drafts by the tokens before them: DFlash2's candidate selector, or DSpark's
// Markov head. dflash.h has the formulas. For a drafter with neither, it does nothing.
#pragma once

#include "models/step/step.h"

namespace tessera {

class Transitions {
 public:
  // The drafter's LM head has so many `successors`. Adds its workspace to `shape`.
  Transitions(const Settings& settings, WeightSet& weights, int successors, ModelShape& shape);

  bool selects() const { return gate_ != nullptr; }
  bool is_markov() const { return rank_ > 0 && !selects(); }

  // Once for all drafts, whose rows of the last layer are x.
  void prepare(Step& s, Tensor x, const NormWeight& norm, Tensor logits) const;
  // To the logits of the rows from `first` on.
  void add_scores(Step& s, Tensor logits, int first) const;

 private:
  int rank_ = 0;
  const MatrixWeight* predecessors_ = nullptr;
  const MatrixWeight* successors_ = nullptr;
  const MatrixWeight* gate_ = nullptr;
  int candidates_ = 0;
  WorkspaceId gates_, previous_;
};

}  // namespace tessera
