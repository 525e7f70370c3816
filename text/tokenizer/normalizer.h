// What BERT's and SentencePiece's tokenizers change in a text before they cut it.
#pragma once

#include <optional>
#include <string>

#include "text/tokenizer/charsmap.h"
#include "text/tokenizer/vocabulary.h"

namespace tessera {

class Normalizer {
 public:
  explicit Normalizer(const Normalization& rules);  // Throws TokenizerError.

  std::string apply(std::string text) const;  // It must be valid UTF-8.

 private:
  std::string map_characters(std::string_view text) const;
  std::string tidy_spaces(std::string_view text) const;

  Normalization rules_;
  std::optional<Charsmap> charsmap_;
};

}  // namespace tessera
