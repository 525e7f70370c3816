// Which chat template `tessera serve` uses.
#pragma once

#include <optional>
#include <string>

#include "text/chat/chat_template.h"
#include "weights/model_files.h"

namespace tessera::cli {

// The template in the file at `path`, or else `text`, or else the model's own if it is usable.
// `text` is Jinja, a built-in template's name or, as in vLLM, a path.
std::optional<ChatTemplate> choose_template(const ModelFiles& files, const std::string& path,
                                            const std::string& text, const Tokenizer& tokenizer);

}  // namespace tessera::cli
