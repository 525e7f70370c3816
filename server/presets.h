// The INI file of llama-server's --models-preset.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tessera {

struct Preset {
  static constexpr std::string_view kShared = "*";  // Also has the keys before any section.

  struct Key {
    std::string name, value;
    int line = 0;
  };

  std::string name;
  std::vector<Key> keys;
};

// The first is kShared, and sections of one name are joined. Throws std::invalid_argument, with the
// line's number but none of its text, which may hold a token.
std::vector<Preset> parse_presets(std::string_view text);

}  // namespace tessera
