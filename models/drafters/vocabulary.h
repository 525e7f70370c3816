// The embedding and LM head of a DFlash or EAGLE drafter. The head may have rows for only some
// tokens, which the tensor d2t then lists.
#pragma once

#include <string>

#include "models/family.h"
#include "models/step/step.h"

namespace tessera {

// What the safetensors' names start with: nothing, or "model.".
std::string drafter_root(const WeightSet& weights);

class DraftVocabulary {
 public:
  // Adds its workspace to `shape`.
  DraftVocabulary(const Settings& settings, WeightSet& weights, const Family& target,
                  ModelShape& shape);

  int size() const { return size_; }  // The head's rows.

  Tensor embed(Step& s) const { return s.embed(*tables_.embedding, tables_.embedding_scale); }
  Tensor logits(Step& s, const Normed& x) const;  // A column for each row of the head.
  Tensor by_token(Step& s, Tensor logits) const;  // A column for each token.

 private:
  TokenTables tables_;
  int size_;
  const TableWeight* columns_ = nullptr;  // Null if the head has every token.
  WorkspaceId own_logits_;
};

}  // namespace tessera
