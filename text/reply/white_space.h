// The white space that may surround a reply's tags.
#pragma once

#include <algorithm>
#include <string_view>

namespace tessera {

inline constexpr std::string_view kSpace = " \t\r\n";

inline bool is_space(char c) { return kSpace.find(c) != std::string_view::npos; }

inline std::string_view trim_start(std::string_view text, std::string_view space = kSpace) {
  return text.substr(std::min(text.find_first_not_of(space), text.size()));
}

inline std::string_view trim_end(std::string_view text) {
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

inline std::string_view trim_space(std::string_view text) { return trim_start(trim_end(text)); }

}  // namespace tessera
