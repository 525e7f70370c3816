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

  std::vector<Token> prompt(std::span<const Token> prefix, std::span<const Token> suffix) const;
  // Beside the model's end tokens: what comes once the middle is written.
  const std::vector<Token>& stop_tokens() const { return stop_tokens_; }

 private:
  std::vector<Token> opening_;  // With a BOS, if the model asks for one.
  Token before_suffix_ = 0;
  Token before_middle_ = 0;
  std::vector<Token> stop_tokens_;
};

}  // namespace tessera
