// A random walk through a grammar's masks, which must never be stuck.
#pragma once

#include <algorithm>
#include <optional>
#include <random>
#include <string>

#include "tests/fuzz/fuzz.h"
#include "text/grammar/grammar.h"

namespace tessera::fuzz {

inline constexpr int kLongestWalk = 160;

// Nothing if it has not ended in time. Punctuation is favoured, since it ends strings and lists.
inline std::optional<std::string> walk(Matcher matcher, const Tokenizer& tokenizer,
                                       std::minstd_rand& random) {
  std::vector<uint32_t> mask((tokenizer.size() + 31) / 32);
  const auto allows = [&](Token token) { return (mask[token / 32] >> token % 32 & 1) != 0; };
  std::string reply;
  for (int step = 0; step < kLongestWalk; ++step) {
    matcher.allow(mask);
    require(std::ranges::any_of(mask, std::identity()));
    if (allows(tokenizer.end_tokens().front())) return reply;
    Token token = static_cast<uint8_t>("\"\"}],"[random() % 5]);
    if (!allows(token)) token = static_cast<Token>(random() % tokenizer.size());
    while (!allows(token)) token = (token + 1) % tokenizer.size();
    matcher.accept(token);
    reply += tokenizer.bytes(token);
  }
  return std::nullopt;
}

}  // namespace tessera::fuzz
