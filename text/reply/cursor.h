// A place in a reply that may yet grow.
//
// The readers of calls advance in steps. A step changes nothing until it has seen all that it
// needs, so one that throws Undecided can be taken again when more text has come.
#pragma once

#include <cstddef>
#include <string_view>

#include "text/reply/white_space.h"

namespace tessera::reply {

// Neither leaves text/reply.
struct Undecided {};  // It depends on text that has not come.
struct Malformed {};  // No further text can mend it.

inline void require(bool well_formed) {
  if (!well_formed) throw Malformed();
}

class Cursor {
 public:
  // `whole` if no text will follow.
  Cursor(std::string_view text, bool whole) : rest_(text), whole_(whole) {}

  std::string_view rest() const { return rest_; }

  bool at_end() const {
    if (rest_.empty() && !whole_) throw Undecided();
    return rest_.empty();
  }

  char peek() const {
    require(!at_end());
    return rest_.front();
  }

  char take() {
    const char c = peek();
    rest_.remove_prefix(1);
    return c;
  }

  // As much as has come, up to one of `ends`.
  std::string_view take_run(std::string_view ends) { return cut(rest_.find_first_of(ends)); }

  // All up to one of `ends`, or as much as a name or a number can have.
  std::string_view word(std::string_view ends) {
    const size_t size = rest_.substr(0, kMaxWordBytes).find_first_of(ends);
    if (size != std::string_view::npos) return cut(size);
    if (rest_.size() < kMaxWordBytes && !whole_) throw Undecided();
    return cut(kMaxWordBytes);
  }

  void skip_space() {
    while (!at_end() && is_space(peek())) take();
  }

  bool only_space_is_left() const {
    Cursor ahead = *this;
    ahead.skip_space();
    return ahead.at_end();
  }

  bool accept_here(std::string_view text) {
    Cursor ahead = *this;
    for (const char expected : text)
      if (ahead.at_end() || ahead.take() != expected) return false;
    *this = ahead;
    return true;
  }

  // White space may come before the tag, and any amount stands for that within it. An empty tag is
  // one that the syntax lacks, so it is never there.
  bool accept(std::string_view tag) {
    Cursor ahead = *this;
    bool loose = true;
    for (const char expected : tag) {
      if (!is_space(expected)) {
        if (loose) ahead.skip_space();
        if (ahead.at_end() || ahead.take() != expected) return false;
      }
      loose = is_space(expected);
    }
    *this = ahead;
    return !tag.empty();
  }

  void expect(std::string_view tag) { require(accept(tag)); }
  bool sees(std::string_view tag) const { return Cursor(*this).accept(tag); }

 private:
  static constexpr size_t kMaxWordBytes = 1024;

  std::string_view cut(size_t size) {
    const std::string_view start = rest_.substr(0, size);
    rest_.remove_prefix(start.size());
    return start;
  }

  std::string_view rest_;
  bool whole_;
};

}  // namespace tessera::reply
