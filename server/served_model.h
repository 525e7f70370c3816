// All that the routes need of a model.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "scheduler/engine.h"
#include "server/api/defaults.h"
#include "server/api/openai/infill.h"
#include "server/api/retrieval/model.h"
#include "server/api/sequence_breakers.h"
#include "text/chat/chat_template.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer/tokenizer.h"

namespace tessera {

// What is known of a model before it loads.
struct ModelLabels {
  std::vector<std::string> aliases;  // With its name.
  std::vector<std::string> tags;
  std::string file;  // Without its folder.
};

class ImageEncoder;

struct ServedModel {
  std::string name;
  Engine& engine;
  Tokenizer tokenizer;
  std::optional<ChatTemplate> chat_template;
  int64_t created = 0;  // Unix time.
  RequestDefaults defaults;
  ModelLabels labels;
  int max_context = 0;      // If not 0, a request may be no longer, whatever the engine allows.
  std::string fingerprint;  // Of the program.
  ImageEncoder* images = nullptr;  // Null if the model sees none.
  Retrieval retrieval;
  GrammarCompiler grammars{tokenizer};
  SequenceBreakers breakers{tokenizer};
  std::optional<Infill> infill = Infill::of(tokenizer);

  int vocab() const { return engine.limits().vocab; }
  size_t context() const {
    return max_context > 0 ? std::min(max_context, engine.limits().context)
                           : engine.limits().context;
  }
};

}  // namespace tessera
