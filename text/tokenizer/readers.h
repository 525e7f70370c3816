// What the readers of GGUF's metadata and of tokenizer.json share. Faults are TokenizerErrors.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "text/tokenizer/vocabulary.h"

namespace tessera::readers {

using nlohmann::json;

// Null if it is absent.
inline const json& field(const json& object, std::string_view key) {
  static const json absent;
  const auto entry = object.find(key);
  return entry == object.end() ? absent : *entry;
}

// The JSON library would cast any number. GGUF files write -1 as an unsigned one.
inline bool fits_an_int(const json& value) {
  if (!value.is_number()) return true;
  const auto number = value.get<double>();
  return number >= INT32_MIN && number <= UINT32_MAX && number == std::floor(number);
}

template <class T>
std::optional<T> read(const json& object, std::string_view key) {
  const json& value = field(object, key);
  constexpr bool kIntegers = std::is_same_v<T, int> || std::is_same_v<T, std::vector<int>>;
  if (kIntegers && !std::ranges::all_of(value, fits_an_int))  // A scalar is a range of one.
    throw TokenizerError(fmt::format("the tokenizer's '{}' must hold 32-bit integers", key));
  try {
    return value.is_null() ? std::nullopt : std::optional(value.get<T>());
  } catch (const json::type_error&) {
    throw TokenizerError(fmt::format("the tokenizer's '{}' has the wrong type", key));
  }
}

template <class T>
T require(const json& object, std::string_view key) {
  if (auto value = read<T>(object, key)) return std::move(*value);
  throw TokenizerError(fmt::format("the tokenizer's '{}' is missing", key));
}

inline bool flag(const json& object, std::string_view key, bool otherwise = false) {
  return read<bool>(object, key).value_or(otherwise);
}

inline std::vector<std::pair<std::string, std::string>> read_merges(const json& list) {
  if (!list.is_array()) throw TokenizerError("the tokenizer's merges are missing");
  std::vector<std::pair<std::string, std::string>> merges;
  merges.reserve(list.size());
  for (const json& merge : list) {
    const auto* line = merge.get_ptr<const std::string*>();
    if (const size_t space = line != nullptr ? line->find(' ', 1) : std::string::npos;
        space != std::string::npos) {
      merges.emplace_back(line->substr(0, space), line->substr(space + 1));
    } else if (merge.is_array() && merge.size() == 2 && merge[0].is_string() &&
               merge[1].is_string()) {
      merges.emplace_back(merge[0].get<std::string>(), merge[1].get<std::string>());
    } else {
      throw TokenizerError(fmt::format("the tokenizer's merge {} is not a pair", merges.size()));
    }
  }
  return merges;
}

inline constexpr const char* kMarkedWords = "\u2581[^\u2581]*";

// Its tokens are kept in SentencePiece's alphabet, so that they decode with spaces between words.
inline void begin_word_piece(Vocabulary& vocabulary) {
  vocabulary.algorithm = Algorithm::WordPiece;
  vocabulary.alphabet = Alphabet::Characters;
  vocabulary.space_prefix = SpacePrefix::IfMissing;
}

// Before a split at spaces, this has the effect of one at all white space.
inline void split_at_white_space(Normalization& rules) {
  rules.strip_left = rules.strip_right = rules.plain_spaces = rules.collapse_spaces = true;
}

// The field is one id or a list of them.
inline std::vector<Token> read_ids(const json& config, std::string_view key) {
  if (field(config, key).is_number()) return {require<Token>(config, key)};
  return read<std::vector<Token>>(config, key).value_or(std::vector<Token>());
}

}  // namespace tessera::readers
