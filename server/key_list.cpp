#include "server/key_list.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace tessera {
namespace {

constexpr std::string_view kBlanks = " \t";

void skip(std::string_view& rest, std::string_view characters) {
  rest.remove_prefix(std::min(rest.find_first_not_of(characters), rest.size()));
}

std::string_view take_until(std::string_view& rest, std::string_view ends) {
  const std::string_view taken = rest.substr(0, rest.find_first_of(ends));
  rest.remove_prefix(taken.size());
  return taken;
}

// The key ends before the first of `ends` that is outside quotes.
std::string take_key(std::string_view& rest, std::string_view ends) {
  skip(rest, kBlanks);
  std::string key;
  while (rest.starts_with('"')) {
    rest.remove_prefix(1);
    key += take_until(rest, "\"");
    if (rest.empty()) throw std::invalid_argument("a quote is not closed");
    rest.remove_prefix(1);
    if (rest.starts_with('"')) key += '"';  // Two quotes stand for one.
  }
  const std::string_view plain = take_until(rest, ends);
  return key.append(plain.substr(0, plain.find_last_not_of(kBlanks) + 1));
}

// Splitting "alice,KEY" would make a key of a name, and "KEY alice" whole would match no request.
std::string key_of_line(std::string_view line) {
  skip(line, kBlanks);
  if (line.starts_with('#')) return {};
  std::string key = take_key(line, ", \t");
  const std::string_view after = line;
  skip(line, ", \t");
  const std::string_view gap = after.substr(0, after.size() - line.size());
  if (line.empty() || (line.starts_with('#') && !gap.ends_with(','))) return key;
  throw std::invalid_argument(fmt::format(
      "there is more after a {0}: give each key its own line, start a comment with #, and put a "
      "key that has a {0} in double quotes",
      gap.find(',') != std::string_view::npos ? "comma" : "blank"));
}

}  // namespace

std::vector<std::string> parse_key_list(std::string_view text) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF", kSeparators = ",\r\n";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());  // $(cat FILE)
  std::vector<std::string> keys;
  for (; !text.empty(); skip(text, kSeparators))
    if (std::string key = take_key(text, kSeparators); !key.empty()) keys.push_back(std::move(key));
  return keys;
}

std::vector<std::string> parse_key_file(std::string_view text) {
  std::vector<std::string> keys;
  for (size_t number = 1; !text.empty(); ++number) {
    try {
      if (std::string key = key_of_line(take_until(text, "\r\n")); !key.empty())
        keys.push_back(std::move(key));
    } catch (const std::invalid_argument& error) {
      throw std::invalid_argument(fmt::format("line {}: {}", number, error.what()));
    }
    if (!text.empty()) text.remove_prefix(text.starts_with("\r\n") ? 2 : 1);
  }
  return keys;
}

}  // namespace tessera
