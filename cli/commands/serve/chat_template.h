// Which chat template `tessera serve` uses.
#pragma once

#include <optional>
#include <string>

#include "text/chat/chat_template.h"
#include "weights/model_files.h"

namespace tessera::cli {

// The template in the file at `path` or, if that is empty, the model's own if it is usable.
std::optional<ChatTemplate> choose_template(const ModelFiles& files, const std::string& path,
                                            const Tokenizer& tokenizer);

}  // namespace tessera::cli
