// Which drafters speculative decoding uses, and how long their drafts may be.
#pragma once

#include <memory>
#include <optional>

#include "models/drafters/kind.h"

namespace tessera {

class ModelFiles;

// By default there is no speculation.
struct SpeculationOptions {
  bool lookup = false;  // In the prompt, the reply so far and the request's prediction.
  // Draft with `files`, or else with an MTP head in the model's own files, if they hold one.
  bool neural = false;
  std::optional<DrafterKind> required;      // Loading fails unless there is a drafter of this kind.
  std::shared_ptr<const ModelFiles> files;  // -md
  bool files_by_default = false;            // No flag named them, so they may be left out.

  // --spec-draft-n-min: shorter drafts are dropped. If it equals max_drafts, the length is fixed.
  int min_drafts = 0;
  std::optional<int> max_drafts;  // --spec-draft-n-max, up to kMaxDrafts. 0 turns speculation off.
  float min_probability = 0;      // --spec-draft-p-min: of a draft being accepted, as estimated.
  // The LM head is most of a drafter's time, and BPE gives frequent tokens low ids. So while a
  // reply keeps to this many first tokens, a multiple of 128, the drafter computes only their
  // logits.
  int frequent_tokens = 96 << 10;
};

}  // namespace tessera
