// Guesses how a text goes on, from the longest earlier match of its end.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/device/types.h"
#include "scheduler/speculation/rate.h"

namespace tessera {

// Adding a token takes constant time. Every guess is scored when the true token comes, whether or
// not it was drafted, so a text that does not repeat itself costs no draft.
class Lookup {
 public:
  static constexpr Token kSeparator = -1;  // No continuation goes past one.

  // The reply is first expected to start as `prediction` does.
  Lookup(std::span<const Token> prediction, std::span<const Token> prompt);

  void add(Token token);

  std::vector<Token> continuation(int most) const;
  // The chance that token `index` of the continuation is right, if all before it are.
  float chance(int index) const;
  float chance_after_miss() const { return chance_at(0); }  // As after a renamed variable.

 private:
  static constexpr int kLengthClasses = 9;

  float chance_at(int length) const;
  size_t bucket(int end) const;
  void index_through(int end);
  int common_suffix(int end) const;
  void find_longer_match();

  std::vector<Token> text_;  // The prediction, a separator, the prompt and the reply.
  // Hash chains, as in LZ77, of the positions that follow each run of three tokens. 0 ends one.
  std::vector<int32_t> latest_, earlier_;
  int source_ = -1;  // Where the continuation starts in text_, if there is one.
  int length_ = 0;   // Of the match before it.
  std::array<Rate, kLengthClasses> rates_;
};

}  // namespace tessera
