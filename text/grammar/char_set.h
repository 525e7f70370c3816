// Sets of Unicode characters, and their spellings as sequences of bytes or digits.
#pragma once

#include <compare>
#include <initializer_list>
#include <vector>

namespace tessera::grammar {

inline constexpr char32_t kLastCharacter = 0x10FFFF;

struct Range {
  char32_t first;
  char32_t last;  // Included.

  auto operator<=>(const Range&) const = default;
};

class CharSet {
 public:
  CharSet() = default;
  CharSet(std::initializer_list<Range> ranges);
  explicit CharSet(std::vector<Range> ranges);

  // In order, and none touches another.
  const std::vector<Range>& ranges() const { return ranges_; }
  bool contains(char32_t code) const;

  CharSet operator~() const;
  CharSet operator|(const CharSet& other) const;
  CharSet operator&(const CharSet& other) const { return ~(~*this | ~other); }
  bool operator<(const CharSet& other) const { return ranges_ < other.ranges_; }

 private:
  std::vector<Range> ranges_;
};

// Every sequence that has one value from each range.
using Digits = std::vector<Range>;

// The numbers of `range`, written in `count` digits of `bits` bits. The first digit may be wider.
std::vector<Digits> split_into_digits(Range range, int bits, int count);

// The characters of `set` in UTF-8, which has no surrogates.
std::vector<Digits> split_into_utf8(const CharSet& set);

}  // namespace tessera::grammar
