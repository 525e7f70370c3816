// A reply's bytes on their way out: first whole characters, then the check for stop strings.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace tessera {

// Turns bytes into valid UTF-8, with the same result however they are cut. Each maximal invalid
// sequence becomes one U+FFFD, as in Python and Rust.
class Utf8Assembler {
 public:
  // The text that is now complete. The start of a character is held back.
  std::string push(std::string_view bytes);
  // At the end: U+FFFD if a character was left unfinished.
  std::string finish();

 private:
  std::string held_;
};

// The same for a whole string.
std::string to_valid_utf8(std::string_view bytes);

// Ends a text before the first stop string to be completed (the longest, if several end at once),
// with the same result however the text is cut, in linear time.
class StopMatcher {
 public:
  explicit StopMatcher(const std::vector<std::string>& stops);  // Empty strings are ignored.

  // The text that can no longer be part of a stop string. Once stopped, nothing.
  std::string push(std::string_view text);
  bool stopped() const { return !found_.empty(); }
  const std::string& found() const { return found_; }  // The string that stopped it.
  // At the end: what was held back because it might have begun a stop string.
  std::string finish();

 private:
  // Knuth-Morris-Pratt.
  struct Stop {
    std::string text;
    std::vector<size_t> border;  // By length of prefix: its longest proper prefix-and-suffix.
    size_t matched = 0;

    size_t extend(size_t length, char next) const;
  };

  std::vector<Stop> stops_;
  std::string held_;
  std::string found_;
};

}  // namespace tessera
