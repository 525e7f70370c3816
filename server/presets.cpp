#include "server/presets.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <stdexcept>

namespace tessera {
namespace {

constexpr std::string_view kBlank = " \t";

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kBlank), text.size()));
  return text.substr(0, text.find_last_not_of(kBlank) + 1);
}

// Within a word or quotes, as in a path or JSON, ; and # are text.
std::string_view without_comment(std::string_view line) {
  bool quoted = false;
  for (size_t i = 0; i < line.size(); ++i) {
    if (line[i] == '"') quoted = !quoted;
    const bool starts_word = i == 0 || kBlank.find(line[i - 1]) != std::string_view::npos;
    if (!quoted && starts_word && (line[i] == ';' || line[i] == '#')) return line.substr(0, i);
  }
  return line;
}

std::string_view unquoted(std::string_view value) {
  const bool quoted = (value.starts_with('"') || value.starts_with('\'')) &&
                      value.find(value[0], 1) == value.size() - 1;
  return quoted ? value.substr(1, value.size() - 2) : value;
}

}  // namespace

std::vector<Preset> parse_presets(std::string_view text) {
  std::vector<Preset> presets = {{std::string(Preset::kShared)}};
  std::map<std::string_view, size_t> places = {{Preset::kShared, 0}};
  size_t current = 0;
  for (int number = 1; !text.empty(); ++number) {
    const size_t end = std::min(text.find_first_of("\r\n"), text.size());
    const std::string_view line = trimmed(without_comment(text.substr(0, end)));
    text.remove_prefix(std::min(end + (text.substr(end).starts_with("\r\n") ? 2 : 1), text.size()));
    if (line.empty()) continue;
    const bool is_section = line.starts_with('[') && line.ends_with(']');
    const size_t equals = line.find('=');
    const std::string_view name =
        trimmed(is_section ? line.substr(1, line.size() - 2) : line.substr(0, equals));
    if (name.empty() || (!is_section && equals == std::string_view::npos))
      throw std::invalid_argument(
          fmt::format("line {} is neither [a model's name] nor key = value", number));
    if (is_section) {
      current = places.try_emplace(name, presets.size()).first->second;
      if (current == presets.size()) presets.push_back({std::string(name)});
    } else {
      presets[current].keys.push_back(
          {std::string(name), std::string(unquoted(trimmed(line.substr(equals + 1)))), number});
    }
  }
  return presets;
}

}  // namespace tessera
