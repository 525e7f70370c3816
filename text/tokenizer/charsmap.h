// SentencePiece's precompiled normalisation rules, such as NFKC.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tessera {

class Charsmap {
 public:
  // The size of a double-array trie (darts-clone's), that trie, and then the replacements, each of
  // which ends with a NUL. Throws TokenizerError.
  explicit Charsmap(std::string_view bytes);

  std::string apply(std::string_view text) const;  // Valid UTF-8 stays so.

 private:
  std::optional<std::string_view> replacement(std::string_view text) const;

  std::vector<uint32_t> units_;
  std::string replacements_;
};

}  // namespace tessera
