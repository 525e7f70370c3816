// Attention as Gemma 4 needs it: windows, heads of 256 and 512, and unscaled scores.
#include <doctest/doctest.h>

#include <cmath>

#include "tests/kernels/attention/attention_case.h"

namespace tessera::test {
namespace {

constexpr int kSizes[] = {256, 512};
constexpr CacheTypes kCaches[] = {{}, kQuantisedCaches[0]};
constexpr double kLargestError = 5e-4;

float unscaled(int size) { return std::sqrt(static_cast<float>(size)); }

// The oldest key that these see is the last of a page, the first of the next, and its second.
std::vector<Chunk> at_window_edges(int window, int tokens) {
  return {{window + 126, tokens}, {window + 127, tokens}, {window + 128, tokens}};
}

TEST_CASE("windows: each kernel once" * doctest::test_suite("quick")) {
  const std::vector<Chunk> chunks = {{300, 1}, {150, 20}, {62, 3}};
  for (const CacheTypes types : kCaches) {
    Attention({4, 1, 256, 24}, chunks, {.types = types}).check();
    Attention({4, 1, 512}, chunks, {.types = types}).check();
  }
}

TEST_SUITE_BEGIN("windows");

TEST_CASE("windows: an image's tokens see all of it, but nothing behind their window") {
  // The first began before the chunk, two touch, one is a lone token, and the last ends the chunk.
  const std::vector<ImageRange> images = {{90, 30}, {133, 150}, {283, 37}, {330, 1}, {350, 50}};
  for (const int size : {64, 128, 256, 512})
    for (const int window : {0, 100})
      Attention({size == 128 ? 5 : 2, 1, size, window}, {{100, 300}, {70, 40}},
                {.types = kCaches[size == 256 ? 1 : 0], .images = images})
          .check();
}

TEST_CASE("windows: mixed steps are within 5e-4") {
  const std::vector<Chunk> chunks = {{700, 1}, {0, 37}, {0, 1}, {571, 19}, {127, 2}};
  for (const int size : kSizes)
    for (const CacheTypes types : kCaches)
      for (const int window : {0, 16, 24, 100, 512}) {
        // Each group meets each head size, cache and window, though not in every combination.
        const int group = 2 << (window / 4 + size / 256 + (types.quantised() ? 2 : 0)) % 4;
        const int kv_heads = group < 8 ? 2 : 1;
        Attention({group * kv_heads, kv_heads, size, window}, chunks,
                  {.types = types, .largest_error = kLargestError})
            .check();
      }
}

TEST_CASE("windows: prefill and decode are within 5e-4 for every group") {
  for (const int size : kSizes)
    for (const CacheTypes types : kCaches)
      for (const int group : {2, 4, 8, 16}) {
        const HeadShape shape = {group, 1, size, size == 256 ? 100 : 0};
        const AttentionSetup setup = {.types = types, .largest_error = kLargestError};
        Attention(shape, {{50, 21 + 256 / group}}, setup).check();
        Attention(shape, {{0, 1}, {63, 1}, {64, 1}, {330, 1}}, setup).check();
      }
}

// A GPU rounds Q8_0 keys to f16, which such sharp scores magnify: those get the oracle's own bound.
TEST_CASE("windows: a scale of 1") {
  for (const int size : kSizes)
    for (const CacheTypes types : kCaches)
      for (const int window : {0, 24})
        Attention({8, 1, size, window}, {{400, 1}, {110, 35}, {0, 9}},
                  {.types = types,
                   .sharpness = unscaled(size),
                   .largest_error = types.quantised() ? 0 : kLargestError})
            .check();
}

TEST_CASE("windows: a query's only key lies in an edge tile") {
  for (const int size : kSizes)
    for (const CacheTypes types : kCaches) {
      const AttentionSetup setup = {.types = types, .largest_error = kLargestError};
      Attention({2, 1, size, 1}, {{63, 1}, {64, 1}, {30, 140}, {127, 2}}, setup).check();
      Attention({8, 1, size, 2}, {{64, 1}, {191, 19}, {0, 9}}, setup).check();
    }
}

TEST_CASE("windows: edges of pages") {
  for (const int size : {64, 128, 256, 512})
    for (const int window : {16, 64, 100})
      for (const int tokens : {1, 18})
        Attention({4, 1, size, window}, at_window_edges(window, tokens)).check();
  Attention({4, 2, 256, 512}, at_window_edges(512, 1)).check();
}

TEST_CASE("windows: chunks longer than the window, and far positions") {
  for (const int size : {64, 128, 256})
    for (const int window : {16, 100})
      Attention({2, 1, size, window}, {{0, 300}, {100'000, 200}, {131'071, 1}}).check();
  Attention({1, 1, 256, 512}, {{40, 1100}}).check();
}

TEST_CASE("windows: heads of 512 in caches of mixed types") {
  for (const CacheTypes types : std::span(kQuantisedCaches).subspan(1))
    Attention({8, 2, 512}, {{300, 1}, {50, 30}}, {.types = types}).check();
}

TEST_CASE("windows: graph replays") {
  const std::vector<Chunk> chunks = {{1300, 1}, {5, 1}, {163, 1}};
  Attention({4, 2, 256, 100}, chunks, {.replayed = true}).check();
  Attention({16, 1, 512}, chunks, {.replayed = true}).check();
}

TEST_CASE("windows: every combination, and full size, on GPUs") {
  if (!has_gpu()) return;
  for (const int size : kSizes)
    for (const CacheTypes types : kCaches)
      for (const int group : {2, 4, 8, 16})
        for (const int window : {0, 16, 24, 100, 512})
          Attention({group, 1, size, window}, {{700, 1}, {0, 37}, {571, 19}, {127, 2}},
                    {.types = types, .largest_error = kLargestError})
              .check(Where::kGpus);
  Attention({8, 2, 512}, {{100, 2048}}).check(Where::kGpus);
  Attention({16, 1, 512}, {{3000, 513}, {16'383, 1}}).check(Where::kGpus);
  Attention({16, 8, 256, 1024}, {{3000, 1500}, {9000, 1}}).check(Where::kGpus);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::test
