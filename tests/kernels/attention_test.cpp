// Every page that a step cannot see, and every slot past a sequence's length, holds NaN: in a
// Q8_0 array, as its scales.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/half.h"
#include "tests/kernels/cache_image.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

constexpr int kSizes[] = {64, 128, 256};

float to_f16(float value) { return f16_to_float(float_to_f16(value)); }

class Attention {
 public:
  // `sharpness` is the scores' standard deviation.
  Attention(HeadShape shape, const std::vector<Chunk>& chunks, CacheTypes types = {},
            float sharpness = 2)
      : shape_(shape),
        types_(types),
        size_(shape.size),
        scale_(sharpness / std::sqrt(static_cast<float>(shape.size))),
        random_(shape.heads + chunks[0].end()),
        paging_(random_, shape, chunks),
        keys_(paging_.cache_elements(), NAN),
        values_(keys_),
        past_keys_(types.keys, shape.size, keys_.size()),
        past_values_(types.values, shape.size, keys_.size()) {
    for (size_t span = 0; span < chunks.size(); ++span)
      for (int position = 0; position < chunks[span].end(); ++position) add_token(span, position);
    name_ = fmt::format("{}/{} heads of {} in {}, {} spans:", shape.heads, shape.kv_heads,
                        shape.size, types.name(), chunks.size());
    for (const Chunk& chunk : std::span(chunks).first(std::min<size_t>(chunks.size(), 8)))
      name_ += fmt::format(" {}+{}", chunk.position, chunk.tokens);
    checked_rows_ = rows_.size();
  }

  // Makes the keys and values from `row` on NaN. Tiles of queries well before it must not notice.
  Attention& spoil_from(size_t row) {
    constexpr size_t kLargestTile = 256;
    checked_rows_ = row - kLargestTile;
    for (; row < rows_.size(); ++row)
      std::fill(&qkv_[row * qkv_cols() + q_cols()], qkv_.data() + (row + 1) * qkv_cols(), NAN);
    return *this;
  }

  void check(Where where = Where::kEverywhere) const {
    const std::vector<Expected> expected = solve();
    for_each_target(
        name_,
        [&](Target& target) {
          Device& device = target.device();
          const TestTensor qkv(target, qkv_, qkv_cols());
          const Array no_turn(target, std::vector<float>(size_ / 2));
          const Array keys(target, past_keys_.bytes());
          const Array values(target, past_values_.bytes());
          const KvLayer cache{keys.data(), values.data(), paging_.pages, types_.keys,
                              types_.values};
          const TestOperand queries(target, paging_.limits.rows, q_cols());
          const TestOperand out(target, paging_.limits.rows, q_cols());
          const auto batch = device.create_batch(shape_, paging_.limits);
          const TileCounts counts = batch->assign(paging_.spans);
          device.rotate_and_cache(qkv, {.frequencies = no_turn.data()}, *batch, cache, queries);
          device.attention(queries, {scale_}, *batch, cache, out);

          const std::vector<float> got = out.read();
          target.expect_close("outputs", std::span(got).first(checked_rows_ * q_cols()), q_cols(),
                              expected, target.promise().operands);
          const int64_t loaded =
              target.expect_kernels("attention", promised(target)).key_tiles_loaded;
          target.expect(loaded == counts.visited * shape_.kv_heads,
                        fmt::format("loaded {} key tiles, but planned {} for each KV head", loaded,
                                    counts.visited));
          check_plan(target, counts);
        },
        where);
  }

 private:
  struct Row {
    size_t span;
    int position;
  };

  int q_cols() const { return shape_.heads * shape_.size; }
  int qkv_cols() const { return (shape_.heads + 2 * shape_.kv_heads) * shape_.size; }
  int group() const { return shape_.heads / shape_.kv_heads; }

  std::set<std::string> promised(const Target& target) const {
    std::set<std::string> kernels;
    for (const BatchSpan& span : paging_.spans) {
      const std::string kernel = target.promise().attention(shape_, span.tokens);
      // wgmma reads its keys and values as the copy engine left them, so only as f16.
      kernels.insert(kernel == "attention/wgmma" && types_.quantised() ? "attention/mma" : kernel);
    }
    return kernels;
  }

  // Queries are exact in f16, and keys and values in the cache's types. A new key resembles one of
  // its token's queries, so that it has weight even in a long context, and a mask that is off by
  // one shows.
  void add_token(size_t span, int position) {
    const bool is_new = position >= paging_.spans[span].position;
    const size_t first = qkv_.size();
    if (is_new) {
      rows_.push_back({span, position});
      qkv_.resize(first + qkv_cols());
      std::generate_n(&qkv_[first], q_cols(), [&] { return to_f16(random_.normal()); });
    }
    for (int head = 0; head < shape_.kv_heads; ++head) {
      const size_t slot = paging_.slot(span, position, head);
      for (size_t i = 0; i < size_; ++i) {
        const float likeness = is_new ? 0.25F * qkv_[first + size_ * head * group() + i] : 0;
        keys_[slot + i] = random_.normal() + likeness;
        values_[slot + i] = random_.normal();
      }
      past_keys_.store(slot, {&keys_[slot], size_});
      past_values_.store(slot, {&values_[slot], size_});
      if (!is_new) continue;
      for (size_t i = 0; i < size_; ++i) {
        past_keys_.erase(slot + i);
        past_values_.erase(slot + i);
      }
      std::copy_n(&keys_[slot], size_, &qkv_[first + (shape_.heads + head) * size_]);
      std::copy_n(&values_[slot], size_,
                  &qkv_[first + (shape_.heads + shape_.kv_heads + head) * size_]);
    }
  }

  // All pairs of a row and a head or, of a large step, a sample that goes through all heads.
  std::vector<Expected> solve() const {
    size_t work = 0;
    for (const Row& row : rows_) work += static_cast<size_t>(row.position + 1) * q_cols();
    size_t stride = 1 + work / (1 << 26);
    while (std::gcd(stride, shape_.heads) != 1) ++stride;
    const size_t last = checked_rows_ * shape_.heads - 1;
    std::vector<Expected> expected((last / stride + 1) * size_);
    parallel_for(static_cast<int>(last / stride + 1), [&](int sample) {
      const size_t pair = last - sample * stride;
      solve_head(pair / shape_.heads, static_cast<int>(pair % shape_.heads),
                 &expected[sample * size_]);
    });
    return expected;
  }

  // A key's weight is off by the roundings of its score's terms, of itself and of the result.
  // A GPU rounds each term of a Q8_0 key, and each Q8_0 value, once more.
  void solve_head(size_t row, int head, Expected* out) const {
    const auto [span, position] = rows_[row];
    const float* q = &qkv_[row * qkv_cols() + head * size_];
    std::vector<double> scores(position + 1);
    std::vector<double> roundings(position + 1);
    for (int key = 0; key <= position; ++key) {
      const float* k = &keys_[paging_.slot(span, key, head / group())];
      double sum = 0;
      double squares = 0;
      for (size_t i = 0; i < size_; ++i) {
        const double term = double{scale_} * q[i] * k[i];
        sum += term;
        squares += term * term;
      }
      scores[key] = sum;
      roundings[key] = (is_quantised(types_.values) ? 3 : 2) +
                       (is_quantised(types_.keys) ? 3 : 1) * std::sqrt(squares);
    }
    const double peak = std::ranges::max(scores);
    double total = 0;
    for (double& score : scores) total += score = std::exp(score - peak);
    std::vector<double> means(size_);
    std::vector<double> errors(size_);
    double total_error = 0;
    for (int key = 0; key <= position; ++key) {
      const float* v = &values_[paging_.slot(span, key, head / group())];
      const double weight = scores[key] / total;
      const double error = weight * roundings[key];
      total_error += error;
      for (size_t i = 0; i < size_; ++i) {
        means[i] += weight * v[i];
        errors[i] += error * std::abs(v[i]);
      }
    }
    const double f32 = 0x1p-24 * (32 + std::sqrt(position));
    for (size_t i = 0; i < size_; ++i) {
      const double error = errors[i] + total_error * std::abs(means[i]);
      out[i] = {row * q_cols() + head * size_ + i,
                means[i],
                {f32 * error + 0x1p-20, 0x1p-11 * error + 0x1p-18}};
    }
  }

  // Bounds the plan without knowing the kernel's tile of queries. A span that starts a page later
  // gives each of its tiles one more page, which counts them. n tiles of equal size, but for the
  // last, have at most tokens / (n - 1) tokens each, which bounds the pages that each can see.
  void check_plan(Target& target, TileCounts counts) const {
    const auto probe = target.device().create_batch(
        shape_, {paging_.limits.rows, 1, paging_.limits.context + kPageTokens});
    const auto visited_alone = [&](int position, int tokens) {
      const std::vector<int32_t> pages(pages_for(position + tokens));
      return probe->assign(std::array{BatchSpan{position, tokens, pages}}).visited;
    };
    int64_t all_tiles = 0;
    int64_t all_pages = 0;
    int64_t visible = 0;
    for (const auto& [position, tokens, pages] : paging_.spans) {
      const int tiles = static_cast<int>(visited_alone(position + kPageTokens, tokens) -
                                         visited_alone(position, tokens));
      for (int tile = 1; tile <= tiles; ++tile)
        visible += pages_for(position +
                             (tile == tiles ? tokens : (tile * tokens + tiles - 2) / (tiles - 1)));
      all_tiles += tiles;
      all_pages += std::ssize(pages);
    }
    target.device().synchronize();
    target.expect(
        all_pages <= counts.visited && counts.visited <= visible &&
            counts.visited + counts.skipped == all_tiles * all_pages,
        fmt::format(
            "{} tiles visited and {} skipped, but {} query tiles on {} pages can see at most {}",
            counts.visited, counts.skipped, all_tiles, all_pages, visible));
  }

  HeadShape shape_;
  CacheTypes types_;
  size_t size_;
  float scale_;
  Random random_;
  Paging paging_;
  std::vector<float> keys_, values_;  // The cache after the step.
  CacheImage past_keys_, past_values_;
  std::vector<float> qkv_;
  std::vector<Row> rows_;
  size_t checked_rows_ = 0;
  std::string name_;
};

TEST_CASE("attention: each kernel once" * doctest::test_suite("quick")) {
  const std::vector<Chunk> chunks = {{700, 1}, {150, 70}, {62, 3}, {0, 8}};
  for (const int size : kSizes)
    for (const CacheTypes types : {CacheTypes{}, kQuantisedCaches[0]})
      Attention({4, 1, size}, chunks, types).check();
  for (const CacheTypes types : std::span(kQuantisedCaches).subspan(1))
    Attention({4, 2, 128}, chunks, types).check();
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

TEST_CASE("attention: ragged batches in a Q8_0 cache") {
  for (const CacheTypes types : kQuantisedCaches)
    for (const int size : kSizes)
      for (const int group : {1, 7})
        Attention({2 * group, 2, size},
                  {{300, 1}, {0, 131}, {0, 1}, {61, 4}, {100, 33}, {250, 10}, {127, 2}, {3, 32}},
                  types)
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
    for (const CacheTypes types : kQuantisedCaches) Attention(shape, chunks, types).check();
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
      Attention({3, 1, size}, {{0, 700}}, types).spoil_from(512).check();
}

TEST_CASE("attention: long contexts") {
  Attention({4, 1, 128}, {{16'500, 1}, {3, 1}}).check();
  Attention({7, 1, 64}, {{8190, 3}, {6000, 40}}).check();
  Attention({4, 2, 128}, {{8150, 70}}).check();
  Attention({6, 1, 256}, {{8190, 1}, {4000, 40}}).check();
  for (const int size : kSizes)
    Attention({4, 1, size}, {{16'500, 1}, {3000, 40}}, kQuantisedCaches[0]).check();
}

TEST_CASE("attention: scores far beyond the range of exp") {
  for (const int size : kSizes) Attention({4, 1, size}, {{900, 1}, {200, 70}}, {}, 60).check();
}

TEST_CASE("attention: other head sizes, on the CPU") {
  for (const int size : {10, 16, 80, 512})
    Attention({6, 1, size}, {{400, 1}, {50, 25}}).check(Where::kCpu);
  for (const int size : {32, 96, 512})
    Attention({6, 1, size}, {{400, 1}, {50, 25}}, kQuantisedCaches[0]).check(Where::kCpu);
}

TEST_CASE("attention: full size, on GPUs") {
  if (!has_gpu()) return;
  Attention({32, 8, 128}, {{0, 2048}}).check(Where::kGpus);
  Attention({32, 8, 128}, {{0, 2048}}, kQuantisedCaches[0]).check(Where::kGpus);
  Attention({24, 4, 256}, {{100, 2048}}).check(Where::kGpus);
  Attention({9, 3, 64}, {{4000, 513}, {32'767, 1}}).check(Where::kGpus);
  std::vector<Chunk> chunks(64);
  Random random(1);
  for (Chunk& chunk : chunks) chunk = {random.below(400), 1};
  Attention({32, 8, 128}, chunks).check(Where::kGpus);
  Attention({32, 8, 128}, chunks, kQuantisedCaches[0]).check(Where::kGpus);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::test
