// Keys as they are written down, Host headers, and presets.
#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "server/http/hosts.h"
#include "server/key_list.h"
#include "server/presets.h"
#include "tests/fuzz/fuzz.h"

namespace tessera::fuzz {
namespace {

std::string in_quotes(std::string_view key) {
  std::string text = "\"";
  for (const char c : key) text.append(c == '"' ? 2 : 1, c);
  return text + '"';
}

void check_presets(std::string_view input) try {
  const std::vector<Preset> presets = parse_presets(input);
  require(presets.front().name == Preset::kShared);
  for (const Preset& preset : presets) {
    require(std::ranges::count(presets, preset.name, &Preset::name) == 1);
    require(std::ranges::count(preset.keys, "", &Preset::Key::name) == 0);
  }
} catch (const std::invalid_argument&) {
  return;
}

}  // namespace

void test_one(std::string_view input) {
  check_presets(input);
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
