// Pooled keys and the choice of blocks, against float64.
#include "kernels/sparse_attention/block_ops.h"

#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/quant/half.h"
#include "kernels/sparse_attention/block_keys.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"
#include "tests/kernels/sparse_attention/listed_case.h"

namespace tessera::test {
namespace {

constexpr HeadShape kShape{4, 1, 64};
constexpr float kEps = 1e-6F;
constexpr BlockIndexer kPublished{.heads = 4, .size = 128, .ratio = 4, .top = 512, .rotated = 64};
constexpr BlockIndexer kTiny{
    .heads = 2, .size = 24, .ratio = 2, .top = 5, .rotated = 12, .rope_gain = 1.25F};

// An image that starts and ends inside blocks. Its rows of 6 tokens straddle them.
constexpr ImageRange kImage{.position = 5, .tokens = 18, .columns = 6};
constexpr RopeSections kSections{11, 10};

RopeIndex index_at(int position, bool has_image) {
  return rope_index(position, &kImage, has_image ? &kImage + 1 : &kImage, 0);
}

// A span is told only of the images that it overlaps.
void add_image(BatchSpan& span) {
  if (span.position >= kImage.end())
    span.rope_offset = kImage.rope_offset();
  else if (span.position + span.tokens > kImage.position)
    span.images = {&kImage, 1};
}

// An indexer's weights on the host.
struct Weights {
  Weights(Random& random, const BlockIndexer& indexer)
      : sizes(indexer),
        query_norm(random.normals(indexer.size)),
        key_norm(random.normals(indexer.size)) {
    for (int i = 0; i < indexer.rotated; i += 2)
      frequencies.push_back(static_cast<float>(std::pow(1e7, -1.0 * i / indexer.rotated)));
    frequencies.insert(frequencies.end(), {float{kSections.rows}, float{kSections.columns}});
  }

  std::vector<double> finish(std::vector<double> head, const std::vector<float>& norm,
                             RopeIndex index) const {
    const double squares = std::inner_product(head.begin(), head.end(), head.begin(), 0.0);
    for (size_t i = 0; i < head.size(); ++i)
      head[i] *= norm[i] / std::sqrt(squares / sizes.size + kEps);
    const size_t half = sizes.rotated / 2;
    for (size_t i = 0; i < half; ++i) {
      const double angle =
          static_cast<float>(index.of_pair(static_cast<int>(i), kSections)) * frequencies[i];
      const double a = sizes.rope_gain * head[i];
      const double b = sizes.rope_gain * head[i + half];
      head[i] = a * std::cos(angle) - b * std::sin(angle);
      head[i + half] = a * std::sin(angle) + b * std::cos(angle);
    }
    head.resize(kPooledKeySize);
    return head;
  }

  BlockIndexer sizes;
  std::vector<float> query_norm, key_norm, frequencies;
};

struct LoadedWeights {
  LoadedWeights(Target& target, const Weights& host)
      : query_norm(target, host.query_norm),
        key_norm(target, host.key_norm),
        frequencies(target, host.frequencies),
        indexer(host.sizes) {
    indexer.query_norm = {query_norm.data(), kEps};
    indexer.key_norm = {key_norm.data(), kEps};
    indexer.frequencies = frequencies.data();
  }

  Array<float> query_norm, key_norm, frequencies;
  BlockIndexer indexer;
};

size_t pooled_halves(const BlockIndexer& indexer, const Paging& paging) {
  return paging.pages * indexer.page_bytes() / sizeof(uint16_t);
}

size_t key_start(const BatchSpan& span, int block, int ratio) {
  const size_t page = span.pages[block * ratio / kPageTokens];
  return (page * (kPageTokens / ratio) + block % (kPageTokens / ratio)) * kPooledKeySize;
}

// Sequences that are pooled side by side, from a position on where no block is open.
class Pooling {
 public:
  Pooling(const BlockIndexer& indexer, const std::vector<Chunk>& chunks, bool has_image)
      : has_image_(has_image), weights_(random_, indexer), paging_(random_, kShape, chunks) {
    for (const BatchSpan& span : paging_.spans) {
      raw_.push_back(random_.normals(static_cast<size_t>(span.tokens) * indexer.size));
      for (int first = 0; first + indexer.ratio <= span.tokens; first += indexer.ratio)
        solve(span, first);
    }
  }

  void check(Target& target) const {
    const std::vector<uint16_t> whole = run(target, paging_.limits.rows);
    std::vector<float> got(whole.size());
    for (const Expected& e : expected_) got[e.index] = f16_to_float(whole[e.index]);
    target.expect_close("keys", got, kPooledKeySize, expected_, kF16);
    target.expect(whole.size() - std::ranges::count(whole, 0xffff) == expected_.size(),
                  "wrote rows of no whole block");
    for (const Phase phase : kPhases) {
      if (has_image_ && phase == Phase::kDecode) continue;  // Images are only prefilled.
      target.set_phase(phase);
      for (const int most : {1, 3, 23})
        target.expect(run(target, most) == whole, fmt::format("spans of {} differ", most));
    }
  }

 private:
  void solve(const BatchSpan& span, int first) {
    const auto [size, ratio] = std::pair(weights_.sizes.size, weights_.sizes.ratio);
    std::vector<double> mean(size);
    for (int i = 0; i < ratio * size; ++i)
      mean[i % size] += double{raw_.back()[first * size + i]} / ratio;
    const int position = span.position + first;
    size_t index = key_start(span, position / ratio, ratio);
    for (const double value :
         weights_.finish(mean, weights_.key_norm, index_at(position, has_image_)))
      expected_.push_back({index++, value, {0, 0x1p-11 * std::abs(value) + 1e-5}});
  }

  // In spans of up to `most` tokens.
  std::vector<uint16_t> run(Target& target, int most) const {
    const LoadedWeights loaded(target, weights_);
    const int size = loaded.indexer.size;
    const Array<uint16_t> pooled(target, pooled_halves(loaded.indexer, paging_));
    const Array<uint8_t> state(target, raw_.size() * sizeof(OpenBlock));
    const TestTensor input(target, paging_.limits.rows, size);
    BatchLimits limits = paging_.limits;
    limits.decode_rows = limits.rows;
    const auto batch = target.device().create_batch(kShape, limits);
    for (int done = 0;; done += most) {
      std::vector<BatchSpan> spans;
      std::vector<float> rows;
      for (int i = static_cast<int>(raw_.size()) - 1; i >= 0; --i) {
        const BatchSpan& all = paging_.spans[i];
        const int tokens = std::min(most, all.tokens - done);
        if (tokens <= 0) continue;
        spans.push_back({all.position + done, tokens, all.pages, {}, i});
        if (has_image_) add_image(spans.back());
        std::copy_n(&raw_[i][static_cast<size_t>(done) * size], tokens * size,
                    std::back_inserter(rows));
      }
      if (spans.empty()) break;
      input.write(rows);
      batch->assign(spans);
      target.device().run(
          PoolKeysOp{loaded.indexer,
                     Tensor{input.data(), static_cast<int>(rows.size()) / size, size},
                     *batch,
                     {state.data(), sizeof(OpenBlock)},
                     {pooled.data()}});
    }
    state.read();
    return pooled.read();
  }

  bool has_image_;
  Random random_{1};
  Weights weights_;
  Paging paging_;
  std::vector<std::vector<float>> raw_;
  std::vector<Expected> expected_;
};

void check_pooling(const BlockIndexer& indexer, const std::vector<Chunk>& chunks,
                   bool has_image = false) {
  const Pooling pooling(indexer, chunks, has_image);
  for_each_target(fmt::format("keys of {}, ratio {}", indexer.size, indexer.ratio),
                  [&](Target& target) { pooling.check(target); });
}

struct ChoiceSetup {
  bool replayed = false;  // In decode, from a graph captured on a step at position 0.
  bool tied = false;      // Every score is zero.
  bool has_image = false;
};

// One step's selection from random pooled keys. All other rows hold NaN.
class Choice {
 public:
  Choice(const BlockIndexer& indexer, const std::vector<Chunk>& chunks, ChoiceSetup setup = {})
      : setup_(setup),
        weights_(random_, indexer),
        paging_(random_, kShape, chunks),
        cols_(indexer.heads * indexer.size),
        queries_(random_.normals(static_cast<size_t>(paging_.limits.rows) * cols_)),
        keys_(pooled_halves(indexer, paging_), 0xffff) {
    if (setup.tied) std::ranges::fill(queries_, 0.0F);
    for (BatchSpan& span : paging_.spans) {
      if (setup.has_image) add_image(span);
      for (int block = 0; block < (span.position + span.tokens) / indexer.ratio; ++block)
        std::generate_n(&keys_[key_start(span, block, indexer.ratio)], kPooledKeySize,
                        [&] { return float_to_f16(random_.between(-2, 2)); });
      for (int token = 0; token < span.tokens; ++token)
        tokens_.push_back({&span, span.position + token + 1});
    }
    parallel_for(paging_.limits.rows, [&](int row) { solve(row); });
  }

  void check(Where where = Where::kEverywhere) const {
    const BlockIndexer& sizes = weights_.sizes;
    for_each_target(
        fmt::format("{} heads of {}, top {}, {} tokens of up to {}", sizes.heads, sizes.size,
                    sizes.top, tokens_.size(), paging_.limits.context),
        [&](Target& target) {
          for (const Phase phase : kPhases) {
            if (setup_.has_image && phase == Phase::kDecode) continue;
            target.set_phase(phase);
            run(target);
          }
        },
        where);
  }

 private:
  struct Scored {
    const BatchSpan* span;
    int length;
    std::vector<double> scores;
    double tolerance = 0;  // For queries in f16.
  };

  void solve(size_t row) {
    const BlockIndexer& sizes = weights_.sizes;
    Scored& token = tokens_[row];
    token.scores.resize(token.length / sizes.ratio);
    for (int col = 0; col < cols_; col += sizes.size) {
      const float* raw = &queries_[row * cols_ + col];
      const auto query = weights_.finish({raw, raw + sizes.size}, weights_.query_norm,
                                         index_at(token.length - 1, setup_.has_image));
      token.tolerance +=
          0x1p-9 * std::sqrt(std::inner_product(query.begin(), query.end(), query.begin(), 0.0));
      for (int block = 0; block < std::ssize(token.scores); ++block) {
        const uint16_t* key = &keys_[key_start(*token.span, block, sizes.ratio)];
        double dot = 0;
        for (int i = 0; i < sizes.size; ++i) dot += query[i] * f16_to_float(key[i]);
        token.scores[block] += std::max(dot, 0.0);
      }
    }
  }

  bool is_right(const Scored& token, std::span<const int32_t> rows) const {
    const int ratio = weights_.sizes.ratio;
    std::vector<int32_t> blocks;
    for (size_t i = 0; i + ratio <= rows.size(); i += ratio) blocks.push_back(rows[i] / ratio);
    if (blocks.size() != std::min<size_t>(weights_.sizes.top, token.scores.size()) ||
        !std::ranges::is_sorted(rows) ||
        !std::ranges::equal(rows, cleaned(blocks, ratio, token.length)))
      return false;
    if (blocks.empty()) return true;
    if (setup_.tied) return blocks.back() + 1 == std::ssize(blocks);
    std::vector<double> others = token.scores;
    double least = HUGE_VAL;
    for (const int block : blocks) least = std::min(least, std::exchange(others[block], 0));
    return least >= std::ranges::max(others) - token.tolerance;
  }

  void run(Target& target) const {
    Device& device = target.device();
    const LoadedWeights loaded(target, weights_);
    const Array keys(target, keys_);
    const TestTensor queries(target, queries_, cols_);
    const Array<int32_t> workspace(target, tokens_.size() * loaded.indexer.workspace_bytes() / 4);
    BatchLimits limits = paging_.limits;
    limits.decode_rows = limits.rows;
    const auto batch = device.create_batch(kShape, limits);
    device.reserve(paging_.limits.rows);
    SelectedKeys selected;
    const auto select = [&] {
      device.run(SelectBlocksOp{loaded.indexer,
                                queries,
                                *batch,
                                {keys.data()},
                                {keys.data()},
                                workspace.data(),
                                selected});
    };
    static uint64_t replay_key = 0xb10c'0000;
    const bool decodes = target.phase() == Phase::kDecode;
    if (decodes && setup_.replayed) {
      const std::vector<int32_t> table = {0};
      batch->assign(std::vector(tokens_.size(), BatchSpan{0, 1, table}));
      device.replay(++replay_key, select);
    }
    batch->assign(paging_.spans);
    decodes&& setup_.replayed ? device.replay(replay_key, select) : select();

    const bool keeps_all = limits.context <= loaded.indexer.capacity();
    const bool has_dense_rows = target.promise().gpu && !decodes;
    if (keeps_all && has_dense_rows) {
      target.expect(selected.cache.keys == nullptr, "selected although every key stays");
      target.expect_kernels("index", {});
      return;
    }
    target.expect(selected.cache.keys != nullptr, "there is no selection");
    if (selected.cache.keys == nullptr) return;
    target.expect(selected.dense_length == (has_dense_rows ? selected.capacity : 0),
                  "the wrong tokens are left to dense attention");
    const std::vector<int32_t> memory = workspace.read();
    for (size_t row = 0; row < tokens_.size(); ++row) {
      const int count = memory[selected.counts - workspace.data() + row];
      const int32_t* rows = &memory[selected.rows - workspace.data() + row * selected.capacity];
      target.expect(
          count >= 0 && count <= selected.capacity && is_right(tokens_[row], {rows, rows + count}),
          fmt::format("token {} chose the wrong rows", row));
    }
    std::set<std::string> kernels;
    if (!keeps_all) kernels.insert(promised(target.promise().set));
    target.expect_kernels("index", kernels);
  }

  std::string promised(const std::string& set) const {
    if (set == "simd") return "index/simd";
    return set == "scalar" || weights_.sizes.heads > 4 ? "index/scalar" : "index/blocks-mma";
  }

  ChoiceSetup setup_;
  Random random_{2};
  Weights weights_;
  Paging paging_;
  int cols_;
  std::vector<float> queries_;
  std::vector<uint16_t> keys_;
  std::vector<Scored> tokens_;
};

TEST_CASE("blocks: each kernel once" * doctest::test_suite("quick")) {
  check_pooling(kTiny, {{0, 7}, {128, 4}});
  Choice(kTiny, {{60, 18}, {0, 3}}).check();
  Choice(kTiny, {{60, 1}}).check();
}

TEST_SUITE_BEGIN("blocks");

TEST_CASE("blocks: pooled keys, however a sequence is cut") {
  check_pooling(kPublished, {{0, 70}, {250'112, 13}, {128, 2}, {0, 4}});
  check_pooling(kTiny, {{0, 67}, {128, 1}});
  check_pooling({.size = 128, .ratio = 64, .rotated = 128}, {{0, 140}, {128, 64}});
  check_pooling({.size = 7, .ratio = 1}, {{0, 5}, {3, 2}});
}

TEST_CASE("blocks: the best blocks and the open one") {
  Choice(kPublished, {{2040, 37}, {0, 6}, {9000, 1}, {5001, 3}}).check();
  Choice(kPublished, {{2050, 1}, {2051, 1}, {0, 1}, {70'001, 1}}).check();
  Choice(kTiny, {{0, 90}, {300, 17}}).check();
  for (const int heads : {1, 3, 6})
    Choice({.heads = heads, .size = 64, .ratio = 8, .top = 30, .rotated = 64}, {{900, 20}}).check();
}

TEST_CASE("blocks: keys and queries in and after an image, with M-RoPE") {
  check_pooling(kPublished, {{0, 37}, {128, 9}}, true);
  Choice({.heads = 4, .size = 128, .ratio = 2, .top = 3, .rotated = 64},
         {{0, 40}, {14, 5}, {50, 1}}, {.has_image = true})
      .check();
}

TEST_CASE("blocks: of blocks that tie, the lowest win") {
  Choice(kTiny, {{300, 17}}, {.tied = true}).check();
}

TEST_CASE("blocks: a GPU prefills without a selection just while every key would stay") {
  for (const int length : {2051, 2052})
    for (const int tokens : {1, 9}) Choice(kPublished, {{length - tokens, tokens}, {5, 1}}).check();
}

TEST_CASE("blocks: a graph captured while sequences were short still selects") {
  Choice(kPublished, {{3000, 1}, {2, 1}, {2051, 1}}, {.replayed = true}).check();
}

TEST_CASE("blocks: more scores than the scratch holds, on GPUs") {
  if (!has_gpu()) return;
  Choice(kPublished, {{262'144 - 140, 140}, {3000, 9}}).check(Where::kGpus);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::test
