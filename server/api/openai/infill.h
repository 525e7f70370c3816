// Prompts that ask a code model for the text between a prefix and a suffix.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "text/tokenizer/tokenizer.h"

namespace tessera {

class Infill {
 public:
  // Nothing if the model has no fill-in-the-middle tokens.
  static std::optional<Infill> of(const Tokenizer& tokenizer);

  std::vector<Token> prompt(std::span<const Token> prefix, std::span<const Token> suffix,
                            std::span<const Token> other_files = {}) const;
  std::optional<Token> repository_marker() const { return repository_marker_; }
  std::optional<Token> file_marker() const { return file_marker_; }
  // Beside the model's end tokens: what comes once the middle is written.
  const std::vector<Token>& stop_tokens() const { return stop_tokens_; }

 private:
  std::vector<Token> opening_;  // With a BOS, if the model asks for one.
  std::optional<Token> repository_marker_, file_marker_;
  Token before_suffix_ = 0;
  Token before_middle_ = 0;
  std::vector<Token> stop_tokens_;
};

}  // namespace tessera
