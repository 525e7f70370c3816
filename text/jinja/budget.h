// Limits on one rendering. A template comes with a model's file, and its input from a client.
#pragma once

#include <cstddef>
#include <string>

#include "text/jinja/error.h"

namespace tessera::jinja {

inline constexpr size_t kMaxSteps = 50'000'000;
inline constexpr size_t kMaxTextBytes = 64 << 20;  // Of the output, and of any string on the way.
inline constexpr size_t kMaxItems = 4 << 20;       // Of any list.
inline constexpr int kMaxNesting = 200;            // Of values, and of the template's syntax.
inline constexpr int kMaxDepth = 1000;             // Of evaluation, through macros.

[[noreturn]] void fail(const std::string& message);

// While one lives, the work that this thread does on values counts against kMaxSteps.
class Budget {
 public:
  Budget();
  ~Budget();
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;

  // A step is one node evaluated, one item visited, or some tens of bytes read or written.
  static void spend(size_t steps);
};

// Counts one level of recursion for as long as it lives.
class Level {
 public:
  Level(int& depth, int limit) : depth_(depth) {
    if (depth >= limit) fail("nested more than " + std::to_string(limit) + " levels deep");
    ++depth;
  }
  ~Level() { --depth_; }
  Level(const Level&) = delete;
  Level& operator=(const Level&) = delete;

 private:
  int& depth_;
};

}  // namespace tessera::jinja
