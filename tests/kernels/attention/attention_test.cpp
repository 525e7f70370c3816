// Causal attention over whole sequences.
#include <doctest/doctest.h>

#include "tests/kernels/attention/attention_case.h"

namespace tessera::test {
namespace {

constexpr int kSizes[] = {64, 128, 256};

TEST_CASE("attention: each kernel once" * doctest::test_suite("quick")) {
  const std::vector<Chunk> chunks = {{700, 1}, {150, 70}, {62, 3}, {0, 8}};
  for (const int size : kSizes)
    for (const CacheTypes types : {CacheTypes{}, kQuantisedCaches[0]})
      Attention({4, 1, size}, chunks, {types}).check();
  for (const CacheTypes types : std::span(kQuantisedCaches).subspan(1))
    Attention({4, 2, 128}, chunks, {types}).check();
}

TEST_SUITE_BEGIN("attention");

TEST_CASE("attention: ragged batches for every group") {
  for (const int size : kSizes)
    for (const int group : {1, 3, 4, 7, 8, 32}) {
      const int kv_heads = group < 8 ? 2 : 1;
      Attention({group * kv_heads, kv_heads, size},
                {{300, 1}, {0, 131}, {0, 1}, {61, 4}, {100, 33}, {250, 10}, {127, 2}, {3, 32}})
          .check();
    }
}

TEST_CASE("attention: ragged batches in every pair of cache types") {
  for (const CacheTypes types : kQuantisedCaches)
    for (const int size : kSizes)
      for (const int group : {1, 7})
        Attention({2 * group, 2, size},
                  {{300, 1}, {0, 131}, {0, 1}, {61, 4}, {100, 33}, {250, 10}, {127, 2}, {3, 32}},
                  {types})
            .check();
}

TEST_CASE("attention: decoding at the edges of pages") {
  std::vector<Chunk> chunks;
  for (const int keys :
       {1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 255, 256, 257, 511, 513, 1025})
    chunks.push_back({keys - 1, 1});
  for (const HeadShape shape : {HeadShape{9, 3, 64}, HeadShape{8, 2, 128}, HeadShape{32, 1, 128},
                                HeadShape{2, 2, 64}, HeadShape{12, 2, 256}}) {
    Attention(shape, chunks).check();
    for (const CacheTypes types : kQuantisedCaches) Attention(shape, chunks, {types}).check();
  }
}

TEST_CASE("attention: chunks of 1 to 2,048 tokens") {
  for (const int size : kSizes)
    for (const int tokens :
         {1, 2, 3, 8, 9, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 256, 512, 1000, 2048})
      Attention({tokens < 1000 ? 4 : 2, 1, size}, {{tokens % 2 == 0 ? 128 : 187, tokens}, {70, 1}})
          .check();
}

TEST_CASE("attention: a chunk's later pages are not read for its earlier tokens") {
  for (const int size : kSizes)
    for (const CacheTypes types : {CacheTypes{}, kQuantisedCaches[0]})
      Attention({3, 1, size}, {{0, 700}}, {types}).spoil_from(512).check();
}

TEST_CASE("attention: long contexts") {
  Attention({4, 1, 128}, {{16'500, 1}, {3, 1}}).check();
  Attention({7, 1, 64}, {{8190, 3}, {6000, 40}}).check();
  Attention({4, 2, 128}, {{8150, 70}}).check();
  Attention({6, 1, 256}, {{8190, 1}, {4000, 40}}).check();
  for (const int size : kSizes)
    Attention({4, 1, size}, {{16'500, 1}, {3000, 40}}, {kQuantisedCaches[0]}).check();
}

TEST_CASE("attention: scores far beyond the range of exp") {
  for (const int size : kSizes)
    Attention({4, 1, size}, {{900, 1}, {200, 70}}, {.sharpness = 60}).check();
}

TEST_CASE("attention: other head sizes, on the CPU") {
  for (const int size : {10, 16, 80, 512})
    Attention({6, 1, size}, {{400, 1}, {50, 25}}).check(Where::kCpu);
  for (const int size : {32, 96, 512})
    Attention({6, 1, size}, {{400, 1}, {50, 25}}, {kQuantisedCaches[0]}).check(Where::kCpu);
}

TEST_CASE("attention: full size, on GPUs") {
  if (!has_gpu()) return;
  Attention({32, 8, 128}, {{0, 2048}}).check(Where::kGpus);
  Attention({32, 8, 128}, {{0, 2048}}, {kQuantisedCaches[0]}).check(Where::kGpus);
  Attention({24, 4, 256}, {{100, 2048}}).check(Where::kGpus);
  Attention({9, 3, 64}, {{4000, 513}, {32'767, 1}}).check(Where::kGpus);
  std::vector<Chunk> chunks(64);
  Random random(1);
  for (Chunk& chunk : chunks) chunk = {random.below(400), 1};
  Attention({32, 8, 128}, chunks).check(Where::kGpus);
  Attention({32, 8, 128}, chunks, {kQuantisedCaches[0]}).check(Where::kGpus);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::test
