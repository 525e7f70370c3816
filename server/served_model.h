// All that the routes need of a model.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "scheduler/engine.h"
#include "server/api/defaults.h"
#include "server/api/openai/infill.h"
#include "text/chat/chat_template.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer/tokenizer.h"

namespace tessera {

struct ServedModel {
  std::string name;
  Engine& engine;
  Tokenizer tokenizer;
  std::optional<ChatTemplate> chat_template;
  int64_t created = 0;  // Unix time.
  RequestDefaults defaults;
  GrammarCompiler grammars{tokenizer};
  std::optional<Infill> infill = Infill::of(tokenizer);

  int vocab() const { return engine.limits().vocab; }
  size_t context() const { return engine.limits().context; }
};

}  // namespace tessera
