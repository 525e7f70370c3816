// Keys as they are written down, and Host headers.
#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "server/http/hosts.h"
#include "server/key_list.h"
#include "tests/fuzz/fuzz.h"

namespace tessera::fuzz {
namespace {

std::string in_quotes(std::string_view key) {
  std::string text = "\"";
  for (const char c : key) text.append(c == '"' ? 2 : 1, c);
  return text + '"';
}

}  // namespace

void test_one(std::string_view input) {
  const bool one_line = !input.empty() && input.find_first_of("\r\n") == std::string_view::npos;
  for (const auto parse : {parse_key_list, parse_key_file}) {
    if (one_line) require(parse(in_quotes(input)) == std::vector{std::string(input)});
    std::vector<std::string> keys;
    try {
      keys = parse(input);
    } catch (const std::invalid_argument&) {
      continue;
    }
    require(std::ranges::count(keys, "") == 0);
  }
  // Whoever owns a domain chooses what comes before it.
  if (!input.starts_with('[')) require(!AllowedHosts().allows(std::string(input) + ".example:80"));
}

}  // namespace tessera::fuzz
