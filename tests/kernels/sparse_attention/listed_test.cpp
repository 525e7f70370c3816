// The preparation pass, and attention to the rows that it lists.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "kernels/sparse_attention/block_ops.h"
#include "tests/kernels/sparse_attention/listed_case.h"

namespace tessera::test {
namespace {

constexpr int kFullWidth = 2051;

// With counts, what lies past them is valid, and must go all the same.
void check_preparation(const std::vector<Chunk>& chunks, int width, int ratio, bool counted) {
  constexpr HeadShape kShape{1, 1, 64};
  Random random(width);
  const Paging paging(random, kShape, chunks);
  std::vector<int32_t> blocks, given;
  std::vector<std::vector<int32_t>> expected;
  for (const Chunk& chunk : chunks)
    for (int length = chunk.position + 1; length <= chunk.end(); ++length) {
      const auto list = random_list(random, static_cast<int>(given.size()), width, length / ratio);
      blocks.insert(blocks.end(), list.begin(), list.end());
      given.push_back(counted ? random.below(width + 1) : width);
      expected.push_back(cleaned(std::span(list).first(given.back()), ratio, length));
    }
  for_each_target(fmt::format("lists of {}, ratio {}", width, ratio), [&](Target& target) {
    const Array lists(target, blocks);
    const Array lengths(target, given);
    const ChosenBlocks chosen{lists.data(), counted ? lengths.data() : nullptr, paging.limits.rows,
                              width, ratio};
    const Array<int32_t> rows(target, given.size() * chosen.capacity());
    const Array<int32_t> counts(target, given.size());
    const auto batch = target.device().create_batch(kShape, paging.limits);
    batch->assign(paging.spans);
    target.device().run(ListKeysOp{chosen, *batch, rows.data(), counts.data()});
    const std::vector<int32_t> got = rows.read();
    const std::vector<int32_t> got_counts = counts.read();
    for (size_t token = 0; token < expected.size(); ++token)
      target.expect(
          std::cmp_equal(got_counts[token], expected[token].size()) &&
              std::ranges::equal(expected[token], std::span(got).subspan(token * chosen.capacity(),
                                                                         got_counts[token])),
          fmt::format("the list of token {} is wrong", token));
    target.expect_kernels("prepare", {target.promise().gpu ? "prepare/shared" : "prepare/scalar"});
  });
}

TEST_CASE("listed keys: each kernel once" * doctest::test_suite("quick")) {
  check_preparation({{90, 5}}, 9, 4, true);
  ListedAttention({12, 1, 256}, {{200, 5}}, 70).check();
  ListedAttention({2, 1, 128}, {{0, 257}}, 5, kQuantisedCaches[0]).check();
}

TEST_SUITE_BEGIN("listed");

TEST_CASE("listed keys: invalid and repeated entries go, and the order stays") {
  for (const bool counted : {false, true}) {
    for (const int ratio : {1, 4, 64})
      check_preparation({{600 * ratio, 20}, {0, 11}, {300, 1}}, 512, ratio, counted);
    check_preparation({{65'000, 10}}, kFullWidth, 1, counted);
    check_preparation({{7, 10}}, 1, 2, counted);
  }
}

TEST_CASE("listed keys: groups of 4, 8 and 12 heads on 32k and 64k keys") {
  for (const int keys : {32'768, 65'536})
    for (const int group : {4, 8, 12})
      ListedAttention({group, 1, 256}, {{keys - 5, 5}}, kFullWidth).check();
}

TEST_CASE("listed keys: many tokens on 32k and 64k keys, on GPUs") {
  if (!has_gpu()) return;
  for (const int keys : {32'768, 65'536})
    for (const int group : {4, 8, 12})
      ListedAttention({group, 1, 256}, {{keys - 260, 260}}, kFullWidth).check(Where::kGpus);
}

TEST_CASE("listed keys: ragged steps") {
  for (const int size : {128, 256}) {
    ListedAttention({24, 2, size}, {{900, 1}, {0, 1}, {15, 3}, {300, 6}}, 150).check();
    ListedAttention({6, 2, size}, {{500, 200}, {0, 70}, {1000, 1}}, 35).check();
  }
  ListedAttention({16, 1, 256}, std::vector<Chunk>(40, {70, 1}), 67).check();
  ListedAttention({20, 1, 128}, {{100, 6}}, 67).check();
  ListedAttention({20, 1, 128}, {{0, 257}}, 18).check();
}

TEST_CASE("listed keys: every pair of cache types") {
  for (const CacheTypes types : kQuantisedCaches) {
    for (const int size : {128, 256})
      ListedAttention({24, 2, size}, {{900, 5}, {0, 2}}, 150, types).check();
    ListedAttention({4, 2, 256}, {{100, 260}}, 35, types).check();
  }
}

TEST_CASE("listed keys: results in a scrambled order fail") {
  constexpr HeadShape kShape{12, 1, 256};
  const ListedAttention attention(kShape, {{300, 5}}, 100);
  for_each_target("scrambled", [&](Target& target) {
    const std::vector<float> got = attention.run(target);
    target.expect(attention.error(got) < ListedAttention::kMaxError, "wrong as it came");
    // Two columns, pairs, chunks, fragments, heads or tokens that have changed places.
    for (const int distance : {1, 2, 8, 16, kShape.size, kShape.heads * kShape.size}) {
      std::vector<float> scrambled = got;
      std::swap_ranges(scrambled.data(), &scrambled[distance], &scrambled[distance]);
      target.expect(attention.error(scrambled) > ListedAttention::kMaxError,
                    fmt::format("a swap over {} goes unnoticed", distance));
    }
  });
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::test
