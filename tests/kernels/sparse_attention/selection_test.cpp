// Attention with selected keys, sinks and inverse RoPE.
#include <doctest/doctest.h>

#include "tests/kernels/attention/attention_case.h"

namespace tessera::test {
namespace {

constexpr int kWindow = 128;

Selection lists(int ratio) { return {ratio, 512, {512, 0, 1, 63, 64, 65, 17, 200, 511, 2, 128}}; }
Selection all(int ratio) { return {.ratio = ratio}; }

AttentionSetup like_deepseek(const Selection& selection, bool replayed = false) {
  return {.sharpness = 1,
          .values_are_keys = true,
          .sinks = true,
          .inverse_rope = true,
          .selection = selection,
          .replayed = replayed};
}

// The first can see more than 512 rows, and the others lie around the ends of rows and windows.
std::vector<Chunk> decode_chunks(int ratio) {
  return {{600 * ratio, 1},    {70 * ratio, 1}, {0, 1},   {65 * ratio - 2, 1},
          {64 * ratio - 1, 1}, {66 * ratio, 1}, {127, 1}, {128, 1}};
}

TEST_CASE("selection: each kernel once" * doctest::test_suite("quick")) {
  const Selection few = {4, 70, {70, 0, 5}};
  Attention({4, 1, 512, 16}, {{300, 1}, {2, 1}}, like_deepseek(few)).check();
  Attention({16, 1, 512, 16}, {{290, 17}}, like_deepseek(few)).check();
  Attention({4, 2, 256}, {{70, 1}, {0, 5}}, {.selection = all(1)}).check();
  Attention({4, 1, 128}, {{300, 1}, {50, 20}}, {.sinks = true}).check();
}

TEST_SUITE_BEGIN("selection");

TEST_CASE("selection: one-token steps") {
  for (const int heads : {4, 64})
    for (const int window : {0, kWindow})
      for (const int ratio : {1, 4, 128})
        for (const Selection& selection : {lists(ratio), all(ratio)})
          Attention({heads, 1, 512, window}, decode_chunks(ratio), like_deepseek(selection))
              .check();
}

TEST_CASE("selection: chunks") {
  for (const int window : {0, kWindow})
    for (const int ratio : {1, 4, 128}) {
      const std::vector<Chunk> chunks = {{600 * ratio - 7, 23}, {0, 9}, {250, 1}, {120, 14}};
      for (const Selection& selection : {lists(ratio), all(ratio)})
        Attention({4, 1, 512, window}, chunks, like_deepseek(selection)).check();
    }
}

TEST_CASE("selection: chunks with 64 heads") {
  Attention({64, 1, 512, kWindow}, {{2100, 11}, {0, 6}}, like_deepseek(lists(4))).check();
  Attention({64, 1, 512, kWindow}, {{8310, 13}, {125, 5}}, like_deepseek(all(128))).check();
  Attention({64, 1, 512}, {{600, 17}}, like_deepseek(lists(1))).check();
  Attention({64, 1, 512, kWindow}, {{2100, 3}, {254, 4}}, like_deepseek(lists(4))).check();
}

TEST_CASE("selection: keys and values that differ") {
  for (const int window : {0, 24})
    for (const int ratio : {1, 4})
      for (const Selection& selection : {lists(ratio), all(ratio)}) {
        const AttentionSetup setup = {.sinks = window > 0, .selection = selection};
        Attention({6, 2, 256, window}, decode_chunks(ratio), setup).check();
        Attention({6, 2, 256, window}, {{530 * ratio, 12}, {0, 7}}, setup).check();
      }
  Attention({6, 2, 256}, {{600, 5}, {0, 260}},
            {.sinks = true, .selection = Selection{1, 20, {20, 0, 3}}})
      .check();
  Attention({32, 2, 256}, {{600, 5}, {0, 4}}, {.selection = lists(1)}).check();
  Attention({4, 1, 512, 24}, {{600, 5}, {0, 4}}, {.selection = lists(4)}).check();
}

TEST_CASE("selection: a token without keys gives zero") {
  for (const bool sinks : {false, true})
    for (const Selection& selection : {Selection{4, 512, {0}}, all(128)})
      for (const int tokens : {1, 20}) {
        const std::vector<Chunk> chunks = {{100, tokens}, {0, 1}};
        for (const int heads : {4, 64})
          Attention({heads, 1, 512}, chunks,
                    {.values_are_keys = true, .sinks = sinks, .selection = selection})
              .check();
        Attention({4, 2, 256}, chunks, {.sinks = sinks, .selection = selection}).check();
      }
}

TEST_CASE("selection: graph replays") {
  for (const int heads : {4, 64}) {
    Attention({heads, 1, 512, kWindow}, decode_chunks(4), like_deepseek(lists(4), true)).check();
    Attention({heads, 1, 512, kWindow}, decode_chunks(128), like_deepseek(all(128), true)).check();
  }
  Attention({4, 1, 512, kWindow}, std::vector<Chunk>(20, {300, 1}), like_deepseek(lists(4), true))
      .check();
  Attention({6, 2, 256}, decode_chunks(1), {.selection = lists(1), .replayed = true}).check();
}

TEST_CASE("selection: sinks without a selection") {
  for (const int size : {64, 128, 256, 512})
    for (const int window : {0, 24})
      Attention({6, 2, size, window}, {{1100, 1}, {0, 1}, {50, 40}, {0, 3}}, {.sinks = true})
          .check();
}

TEST_CASE("selection: inverse RoPE without a selection") {
  const AttentionSetup setup = {.values_are_keys = true, .sinks = true, .inverse_rope = true};
  for (const int heads : {4, 64})
    Attention({heads, 1, 512, kWindow}, {{300, 1}, {0, 1}, {190, 11}}, setup).check();
}

TEST_CASE("selection: a window in a Q8_0 cache, on the CPU") {
  Attention({16, 1, 256, 24}, {{300, 1}, {70, 9}},
            {.types = kQuantisedCaches[0], .selection = lists(4)})
      .check(Where::kCpu);
}

TEST_CASE("selection: full size, on GPUs") {
  if (!has_gpu()) return;
  Attention({64, 1, 512, kWindow}, {{3000, 300}, {0, 140}}, like_deepseek(lists(4)))
      .check(Where::kGpus);
  Attention({64, 1, 512, kWindow}, {{100'000, 200}}, like_deepseek(all(128))).check(Where::kGpus);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::test
