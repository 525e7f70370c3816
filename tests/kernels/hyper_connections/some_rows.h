// For the tests that run some rows of a pass again, alone.
#pragma once

#include <cstddef>
#include <vector>

namespace tessera::test {

struct RowRange {
  int first = 0;
  int count = 0;

  // These rows of `all`, which has `rows` of them.
  std::vector<float> of(const std::vector<float>& all, int rows) const {
    const ptrdiff_t cols = std::ssize(all) / rows;
    return {all.begin() + first * cols, all.begin() + (first + count) * cols};
  }
};

}  // namespace tessera::test
