// What the tests of gated hyper-connections share: their inputs, and the first steps of their
// oracles.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "tests/kernels/inputs.h"

namespace tessera::test::gated {

using Doubles = std::vector<double>;

inline constexpr float kEps = 0.01F;  // Large enough to move the results.

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// N, over each quarter.
inline Doubles normed(Doubles x, const std::vector<float>& weight) {
  const size_t width = x.size() / 4;
  for (size_t start = 0; start < x.size(); start += width) {
    const double squares = std::inner_product(&x[start], &x[start] + width, &x[start], 0.0);
    const double rms = std::sqrt(squares / static_cast<double>(width) + kEps);
    for (size_t i = start; i < start + width; ++i) x[i] *= weight[i] / rms;
  }
  return x;
}

// Residual streams before a join. Row 1 has outliers and row 2 is zero.
struct HostStreams {
  HostStreams(Random& random, int rows, int width, bool fresh)
      : rows(rows),
        width(width),
        fresh(fresh),
        values(random.activations(rows, 4 * width)),
        branch(random.activations(rows, width)),
        gates(size_t{4} * rows) {
    for (float& gate : gates) gate = random.between(0, 2);
    if (rows > 2) {
      values[4 * width + random.below(4 * width)] = 1e5F;
      branch[width + random.below(width)] = -1e5F;
      std::fill_n(values.begin() + ptrdiff_t{8} * width, 4 * width, 0);
      std::fill_n(branch.begin() + ptrdiff_t{2} * width, width, 0);
    }
    if (rows == 1) branch[random.below(width)] = width % 128 == 0 ? 1 : 1e5F;
    if (fresh)
      for (auto* unread : {&values, &gates})
        std::ranges::fill(*unread, std::numeric_limits<float>::quiet_NaN());
  }

  // A row's streams, and the sizes of their terms.
  Doubles joined(size_t row, Doubles& sizes) const {
    Doubles x(size_t{4} * width);
    sizes.resize(x.size());
    for (size_t i = 0; i < x.size(); ++i) {
      const double old = fresh ? 0 : values[row * x.size() + i];
      x[i] = old + (fresh ? 1.0 : gates[4 * row + i / width]) * branch[row * width + i % width];
      sizes[i] = std::abs(old) + std::abs(x[i] - old);
    }
    return x;
  }

  int rows, width;
  bool fresh;
  std::vector<float> values, branch, gates;
};

}  // namespace tessera::test::gated
