// What becomes of each flag of llama-server and vLLM that `tessera serve` does not declare itself.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace tessera::cli {

enum class Fate : uint8_t {
  kWorks,    // `text` is tessera's flag for it.
  kIgnored,  // `text` says why it cannot matter.
  kRefused,  // `text` says what to do instead.
};

inline constexpr int kManyValues = -1;

struct ForeignFlags {
  std::string_view names;  // With spaces between them.
  int values;              // How many follow each.
  Fate fate;
  std::string_view text;
  // If not empty, the row is only for these values. It then comes before tessera's own flag too.
  std::string_view when;
};

// The first row that matches decides.
std::span<const ForeignFlags> foreign_flags();

}  // namespace tessera::cli
