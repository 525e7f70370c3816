#include "text/grammar/char_set.h"

#include <algorithm>
#include <utility>

namespace tessera::grammar {

CharSet::CharSet(std::initializer_list<Range> ranges) : CharSet(std::vector<Range>(ranges)) {}

CharSet::CharSet(std::vector<Range> ranges) {
  std::sort(ranges.begin(), ranges.end());
  for (const Range range : ranges) {
    if (!ranges_.empty() && range.first <= ranges_.back().last + 1) {
      ranges_.back().last = std::max(ranges_.back().last, range.last);
    } else {
      ranges_.push_back(range);
    }
  }
}

bool CharSet::contains(char32_t code) const {
  return std::any_of(ranges_.begin(), ranges_.end(),
                     [code](Range range) { return range.first <= code && code <= range.last; });
}

CharSet CharSet::operator~() const {
  CharSet gaps;
  char32_t next = 0;
  for (const Range range : ranges_) {
    if (range.first > next) gaps.ranges_.push_back({next, range.first - 1});
    next = range.last + 1;
  }
  if (next <= kLastCharacter) gaps.ranges_.push_back({next, kLastCharacter});
  return gaps;
}

CharSet CharSet::operator|(const CharSet& other) const {
  std::vector<Range> both = ranges_;
  both.insert(both.end(), other.ranges_.begin(), other.ranges_.end());
  return CharSet(std::move(both));
}

std::vector<Digits> split_into_digits(Range range, int bits, int count) {
  if (count == 1) return {Digits{range}};
  std::vector<Digits> all;
  const auto add = [&](Range leading, Range last) {
    for (Digits& digits : split_into_digits(leading, bits, count - 1)) {
      digits.push_back(last);
      all.push_back(std::move(digits));
    }
  };
  const char32_t top = (1U << bits) - 1;
  const char32_t low = range.first & top, high = range.last & top;
  Range leading{range.first >> bits, range.last >> bits};
  if (leading.first == leading.last) {
    add(leading, {low, high});
    return all;
  }
  if (low != 0) {
    add({leading.first, leading.first}, {low, top});
    ++leading.first;
  }
  if (high != top) {
    add({leading.last, leading.last}, {0, high});
    --leading.last;
  }
  if (leading.first <= leading.last) add(leading, {0, top});
  return all;
}

std::vector<Digits> split_into_utf8(const CharSet& set) {
  struct Form {
    Range codes;
    int size;
    char32_t lead;
  };
  constexpr Form kForms[] = {{{0, 0x7F}, 1, 0},
                             {{0x80, 0x7FF}, 2, 0xC0},
                             {{0x800, 0xD7FF}, 3, 0xE0},
                             {{0xE000, 0xFFFF}, 3, 0xE0},
                             {{0x10000, kLastCharacter}, 4, 0xF0}};
  std::vector<Digits> all;
  for (const Form& form : kForms) {
    const CharSet part = set & CharSet{form.codes};
    for (const Range range : part.ranges()) {
      for (Digits& bytes : split_into_digits(range, 6, form.size)) {
        for (int i = 0; i < form.size; ++i) {
          const char32_t mark = i == 0 ? form.lead : 0x80;
          bytes[i] = {bytes[i].first | mark, bytes[i].last | mark};
        }
        all.push_back(std::move(bytes));
      }
    }
  }
  return all;
}

}  // namespace tessera::grammar
