// An indexer and attention to its selection give a token the same bits in any pass of a phase.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <map>

#include "kernels/quant/half.h"
#include "kernels/sparse_attention/block_ops.h"
#include "kernels/sparse_attention/compressor_ops.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

constexpr int kLength = 384;
constexpr int kPages = pages_for(kLength);
constexpr int kRatio = 4;
constexpr int kTop = 20;
constexpr int kIndexHeads = 4;
constexpr int kIndexCols = kIndexHeads * kIndexHeadSize;

using Pass = std::vector<Chunk>;

// One sequence, whose caches are full already. With a window the layer is DeepSeek-V4's, and
// without one Flash-Next's.
class SparseLayer {
 public:
  explicit SparseLayer(HeadShape shape) : shape_(shape) {}

  void check(const std::vector<Pass>& passes, Where where) const {
    const auto test = [&](Target& target) {
      for (const Phase phase : kPhases) {
        target.set_phase(phase);
        std::map<int, std::vector<float>> first_seen;
        for (size_t i = 0; i < passes.size(); ++i) {
          const std::vector<float> out = run(target, passes[i]);
          auto next = out.begin();
          for (const Chunk& chunk : passes[i])
            for (int position = chunk.position; position < chunk.end();
                 ++position, next += cols()) {
              const std::vector<float> row(next, next + cols());
              target.expect(same_bits(first_seen.try_emplace(position, row).first->second, row),
                            fmt::format("position {} differs in {} pass {}", position,
                                        phase == Phase::kDecode ? "decode" : "prefill", i));
            }
        }
      }
    };
    for_each_target(fmt::format("{} heads of {}", shape_.heads, shape_.size), test, where);
  }

 private:
  int cols() const { return shape_.heads * shape_.size; }
  size_t cache_halves() const { return size_t{kLength} * shape_.kv_heads * shape_.size; }

  std::vector<uint16_t> random_halves(size_t count) {
    std::vector<uint16_t> halves(count);
    std::ranges::generate(halves, [&] { return float_to_f16(random_.normal()); });
    return halves;
  }

  static std::vector<float> rows_of(const std::vector<float>& all, const Pass& pass) {
    const ptrdiff_t cols = std::ssize(all) / kLength;
    std::vector<float> rows;
    for (const Chunk& chunk : pass)
      rows.insert(rows.end(), all.begin() + chunk.position * cols,
                  all.begin() + chunk.end() * cols);
    return rows;
  }

  std::vector<float> run(Target& target, const Pass& pass) const {
    Device& device = target.device();
    std::vector<BatchSpan> spans;
    int rows = 0;
    for (const Chunk& chunk : pass) {
      spans.push_back({chunk.position, chunk.tokens, pages_, pages_});
      rows += chunk.tokens;
    }
    const auto batch =
        device.create_batch(shape_, {rows, static_cast<int>(spans.size()), kLength, rows});
    device.reserve(rows);
    batch->assign(spans);

    const Array keys(target, keys_);
    const Array values(target, values_);
    const Array index_keys(target, index_keys_);
    const Array no_rotation(target, std::vector<float>(shape_.size / 2));
    const Array cos_sin(target, rows_of(cos_sin_, pass));
    const TestTensor raw(target, rows_of(queries_, pass), cols());
    const TestTensor raw_index(target, rows_of(index_queries_, pass), kIndexCols);
    const TestActivations queries(target, rows, cols());
    const TestActivations index_queries(target, rows, kIndexCols);
    const TestActivations out(target, rows, cols());
    const BlockIndexer blocks{
        .heads = kIndexHeads, .size = kPooledKeySize, .ratio = kRatio, .top = kTop};
    const Array<int32_t> workspace(target, rows * blocks.workspace_bytes() / sizeof(int32_t));

    KvLayer cache{keys.data(), values.data(), kPages};
    AttentionOptions options{.scale = 0.1F};
    if (shape_.window > 0) {
      cache.values = cache.keys;
      int32_t* counts = workspace.data();
      device.run(ToActivationsOp{raw_index, index_queries});
      device.run(SelectRowsOp{
          {index_queries, columns(raw, 0, kIndexHeads), {index_keys.data()}, kRatio, kTop},
          *batch,
          counts + rows,
          counts});
      options.selected = {
          {values.data(), values.data(), kPages}, kRatio, counts + rows, counts, kTop};
      options.cos_sin = cos_sin.data();
    } else {
      device.run(SelectBlocksOp{blocks,
                                raw_index,
                                *batch,
                                {index_keys.data()},
                                cache,
                                workspace.data(),
                                options.selected});
    }
    device.run(RopeCacheOp{raw, {.frequencies = no_rotation.data()}, *batch, cache, queries});
    device.run(AttentionOp{queries, options, *batch, cache, out});
    std::vector<float> result = out.read();
    target.expect(std::ranges::all_of(result, [](float x) { return std::isfinite(x); }),
                  "a result is not finite");
    return result;
  }

  HeadShape shape_;
  Random random_{3};
  std::vector<int32_t> pages_ = random_.permutation(kPages);
  std::vector<uint16_t> keys_ = random_halves(cache_halves());
  std::vector<uint16_t> values_ = random_halves(cache_halves());
  std::vector<uint16_t> index_keys_ = random_halves(size_t{kLength} / kRatio * kIndexHeadSize);
  std::vector<float> queries_ = random_.normals(size_t{kLength} * cols());
  std::vector<float> index_queries_ = random_.normals(size_t{kLength} * kIndexCols);
  std::vector<float> cos_sin_ = random_.normals(size_t{kLength} * kRopeColumns);
};

// Tokens before position 83 keep every key.
void check_passes(HeadShape shape, Where where = Where::kEverywhere) {
  SparseLayer(shape).check({{{0, kLength}},
                            {{32, 1}},
                            {{352, 1}},
                            {{0, 64}},
                            {{64, 19}},
                            {{64, 20}},
                            {{320, 3}, {32, 1}, {96, 1}, {64, 32}},
                            {{0, 1}, {224, 1}, {64, 1}}},
                           where);
}

TEST_CASE("blocks: a token's bits are the same in any pass" * doctest::test_suite("blocks")) {
  check_passes({4, 2, 64});
  check_passes({24, 2, 256});
}

TEST_CASE("selection: a token's bits are the same in any pass" * doctest::test_suite("selection")) {
  check_passes({4, 1, kLatentHeadSize, 128});
  if (has_gpu()) check_passes({64, 1, kLatentHeadSize, 128}, Where::kGpus);
}

}  // namespace
}  // namespace tessera::test
