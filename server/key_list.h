// API keys as people write them down. In both forms a key may be in double quotes, as in CSV.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tessera {

// Neither returns an empty key. Both throw std::invalid_argument, whose message quotes no key.

// Commas or line breaks separate the keys.
std::vector<std::string> parse_key_list(std::string_view text);
// Each line has at most one key. A # at its start or after a blank begins a comment.
std::vector<std::string> parse_key_file(std::string_view text);

}  // namespace tessera
