// One query's attention in float64, and how far from it a kernel may land.
#pragma once

#include <span>
#include <vector>

#include "tests/kernels/attention/cache_image.h"
#include "tests/kernels/harness.h"

namespace tessera::test {

struct SeenKey {
  const float* key;
  const float* value;
};

struct Query {
  std::span<const float> q;
  std::vector<SeenKey> keys;
  double scale = 1;
  double sink = -HUGE_VAL;
  const float* cos_sin = nullptr;
  CacheTypes types;
};

// Fills `out`, whose indices count from `first`.
void solve_attention(const Query& query, size_t first, std::span<Expected> out);

}  // namespace tessera::test
