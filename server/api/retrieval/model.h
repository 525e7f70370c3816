// What the routes need to know of a model that embeds or ranks.
#pragma once

#include <string>

#include "models/pooler.h"

namespace tessera {

struct Retrieval {
  Task task = Task::kGenerate;
  // Of a decoder that ranks, with {query} and {document} in it. An encoder reads them as a pair.
  std::string rerank_prompt;
  bool raw_scores = false;  // Logits, rather than probabilities, unless a request says.
  // What sentence-transformers does to each text for this model.
  std::string prefix;
  bool lowercase = false;
};

}  // namespace tessera
