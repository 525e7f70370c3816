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

// The model's `own`, unless only its processor's template writes the `marker` of an image.
std::optional<ChatTemplate> template_for_images(const std::optional<ChatTemplate>& own,
                                                const std::string& marker, const ModelFiles& files,
                                                const Tokenizer& tokenizer);

}  // namespace tessera::cli
