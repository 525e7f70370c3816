#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "tests/kernels/attention/cache_image.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

// Where the rows of qkv end, and whether the cache's values are its keys.
enum class Form : uint8_t { kQkv, kQk, kQkShared, kQ };

int cols_of(HeadShape shape, Form form) {
  const int kv_parts = form == Form::kQ ? 0 : 1 + static_cast<int>(form == Form::kQkv);
  return (shape.heads + kv_parts * shape.kv_heads) * shape.size;
}

struct Options {
  RopePairs pairs = RopePairs::kSplit;
  bool bias = false;
  bool q_norm = false;
  bool k_norm = false;
  float gain = 1;
  CacheTypes types;
  bool v_norm = false;
  Form form = Form::kQkv;
  int unrotated = 0;
  RopeSections sections;
  // Of every sequence. They lie in the first chunk's, and before the others.
  std::vector<ImageRange> images;
};

class Rotary {
 public:
  Rotary(HeadShape shape, const std::vector<Chunk>& chunks, const Options& options)
      : shape_(shape),
        options_(options),
        cols_(cols_of(shape, options.form)),
        random_(cols_),
        paging_(random_, shape, chunks),
        qkv_(random_.activations(paging_.limits.rows, cols_)),
        bias_(random_.normals(options.bias ? cols_ : 0)),
        q_weight_(random_.normals(options.q_norm ? shape.size : 0)),
        k_weight_(random_.normals(options.k_norm ? shape.size : 0)),
        v_weight_(random_.normals(options.v_norm ? shape.size : 0)) {
    for (int i = 0; i < shape.size - options.unrotated; i += 2)
      frequencies_.push_back(static_cast<float>(std::pow(1e6, -1.0 * i / shape.size)));
    paging_.spans.front().images = options_.images;
    for (BatchSpan& span : std::span(paging_.spans).subspan(1))
      for (const ImageRange& image : options_.images) span.rope_offset += image.rope_offset();
    size_t row = 0;
    for (size_t span = 0; span < chunks.size(); ++span)
      for (int position = chunks[span].position; position < chunks[span].end(); ++position)
        solve(row++, span, position);
  }

  void check() const {
    const std::string name = fmt::format(
        "{}/{} heads of {}, {} x {}, {} pairs, bias {}, norms {}/{}/{}, gain {}, {}", shape_.heads,
        shape_.kv_heads, shape_.size, paging_.limits.rows, cols_,
        options_.pairs == RopePairs::kSplit ? "split" : "adjacent", options_.bias, options_.q_norm,
        options_.k_norm, options_.v_norm, options_.gain, options_.types.name());
    for_each_target(name, [&](Target& target) {
      const Inputs in(target, *this);
      const auto [key_type, value_type] = options_.types;
      const Array keys(target, empty_cache(key_type).bytes());
      const Array values(target, empty_cache(value_type).bytes());
      const TestActivations queries(target, paging_.limits.rows, shape_.heads * shape_.size);
      const auto batch = target.device().create_batch(shape_, paging_.limits);
      batch->assign(paging_.spans);
      void* value_data = (options_.form == Form::kQkShared ? keys : values).data();
      target.device().run(
          RopeCacheOp{in.qkv,
                      in.transform,
                      *batch,
                      {keys.data(), value_data, paging_.pages, key_type, value_type},
                      queries});
      target.expect_close("queries", queries.read(), shape_.heads * shape_.size, queries_,
                          target.promise().activation_precision);
      check_cache(target, "keys", key_type, keys.read(), keys_);
      check_cache(target, "values", value_type, values.read(), values_);
    });
  }

  // Over a cache of random bytes, of which no pair is a large half.
  void check_fused() const {
    for_each_target(
        fmt::format("{}/{} heads of {}, {} columns, {}", shape_.heads, shape_.kv_heads, shape_.size,
                    cols_, options_.types.name()),
        [&](Target& target) {
          Device& device = target.device();
          target.set_phase(Phase::kDecode);
          const Inputs in(target, *this);
          const auto batch = device.create_batch(shape_, paging_.limits);
          const auto run = [&](bool fused) {
            Random random(1);
            const auto past = [&](TensorType type) {
              std::vector<uint8_t> bytes = empty_cache(type).bytes();
              for (uint8_t& byte : bytes) byte = random.bits() & (is_quantised(type) ? 0x9f : 0xbb);
              return bytes;
            };
            const Array keys(target, past(options_.types.keys));
            const Array values(target, past(options_.types.values));
            const KvLayer cache{keys.data(),
                                (options_.form == Form::kQkShared ? keys : values).data(),
                                paging_.pages, options_.types.keys, options_.types.values};
            const TestActivations queries(target, paging_.limits.rows, shape_.heads * shape_.size);
            const TestActivations out(target, paging_.limits.rows, shape_.heads * shape_.size);
            batch->assign(paging_.spans);
            if (fused) {
              device.run(
                  RopeAttentionOp{in.qkv, in.transform, {0.1F}, *batch, cache, queries, out});
            } else {
              device.run(RopeCacheOp{in.qkv, in.transform, *batch, cache, queries});
              device.run(AttentionOp{queries, {0.1F}, *batch, cache, out});
            }
            return std::tuple{out.read(), keys.read(), values.read()};
          };
          target.expect(run(false) == run(true), "one op differs from the two");
          if (target.promise().gpu && target.promise().set != "scalar")
            target.expect_kernels("rotate", {"rotate/fused"});
        });
  }

 private:
  struct Inputs {
    Inputs(Target& target, const Rotary& from)
        : qkv(target, from.qkv_, from.cols_),
          bias(target, from.bias_),
          q_weight(target, from.q_weight_),
          k_weight(target, from.k_weight_),
          v_weight(target, from.v_weight_),
          frequencies(target, from.frequencies_),
          transform{bias.data(),
                    {q_weight.data(), kQEps},
                    {k_weight.data(), kKEps},
                    {v_weight.data(), kVEps},
                    frequencies.data(),
                    from.options_.pairs,
                    from.options_.gain,
                    from.options_.unrotated,
                    from.options_.sections} {}

    TestTensor qkv;
    Array<float> bias, q_weight, k_weight, v_weight, frequencies;
    HeadTransform transform;
  };

  static constexpr float kQEps = 1e-2F;
  static constexpr float kKEps = 1e-1F;
  static constexpr float kVEps = 3e-2F;

  std::vector<double> head(size_t row, size_t index, const std::vector<float>& weight,
                           double eps) const {
    std::vector<double> x(shape_.size);
    double mean = 0;
    for (size_t i = 0; i < x.size(); ++i) {
      const size_t col = index * x.size() + i;
      x[i] = double{qkv_[row * cols_ + col]} + (bias_.empty() ? 0 : bias_[col]);
      mean += x[i] * x[i] / shape_.size;
    }
    for (size_t i = 0; i < weight.size(); ++i) x[i] *= weight[i] / std::sqrt(mean + eps);
    return x;
  }

  // A token's time, row and column, by counting through the sequence as Qwen's processors do.
  std::array<int, 3> coordinates(int position) const {
    int next = 0, counted = 0;
    for (const auto& [start, tokens, columns] : options_.images) {
      if (position < start) break;
      next += start - counted;
      const int index = position - start;
      if (index < tokens) return {next, next + index / columns, next + index % columns};
      next += std::max(columns, tokens / columns);
      counted = start + tokens;
    }
    next += position - counted;
    return {next, next, next};
  }

  std::vector<double> rotated(const std::vector<double>& x, int position) const {
    std::vector<double> y = x;
    for (size_t i = 0; i < frequencies_.size(); ++i) {
      const size_t a = options_.pairs == RopePairs::kSplit ? i : 2 * i;
      const size_t b = options_.pairs == RopePairs::kSplit ? i + frequencies_.size() : 2 * i + 1;
      const int sections[] = {INT32_MAX, options_.sections.rows, options_.sections.columns};
      const size_t axis = std::cmp_less(i / 3, sections[i % 3]) ? i % 3 : 0;
      const double angle = static_cast<float>(coordinates(position)[axis]) * frequencies_[i];
      y[a] = options_.gain * (x[a] * std::cos(angle) - x[b] * std::sin(angle));
      y[b] = options_.gain * (x[a] * std::sin(angle) + x[b] * std::cos(angle));
    }
    if (is_quantised(options_.types.keys)) hadamard(std::span(y));
    return y;
  }

  // A code is within half a step, and a subnormal scale may fall short of the largest value.
  static void add(std::vector<Expected>& to, size_t first, const std::vector<double>& head,
                  TensorType type = TensorType::F16) {
    const double f32 = 0x1p-19 * largest_magnitude(std::span(head));
    for (size_t i = 0; i < head.size(); ++i) {
      double rounding = (type == TensorType::BF16 ? 0x1p-8 : 0x1p-11) * std::abs(head[i]) + 0x1p-25;
      if (is_quantised(type)) {
        const auto group = std::span(head).subspan(i - i % kCacheGroup, kCacheGroup);
        const double largest = largest_magnitude(group);
        rounding = (1 + 0x1p-10) * largest / 254 + 127 * 0x1p-25;
        // Four bits reach 8 steps on the largest value's side, and 7 on the other.
        if (type == TensorType::Q4_0)
          rounding = std::max(largest / 16, std::abs(head[i]) - largest * 7 / 8) +
                     0x1p-10 * largest + 8 * 0x1p-25;
      }
      to.push_back({first + i, head[i], {f32, f32 + rounding}});
    }
  }

  void solve(size_t row, size_t span, int position) {
    for (int h = 0; h < shape_.heads; ++h)
      add(queries_, queries_.size(), rotated(head(row, h, q_weight_, kQEps), position));
    if (options_.form == Form::kQ) return;
    const int first_value = shape_.heads + (options_.form == Form::kQkv ? shape_.kv_heads : 0);
    for (int h = 0; h < shape_.kv_heads; ++h) {
      const size_t slot = paging_.slot(span, position, h);
      add(keys_, slot, rotated(head(row, shape_.heads + h, k_weight_, kKEps), position),
          options_.types.keys);
      if (options_.form != Form::kQkShared)
        add(values_, slot, head(row, first_value + h, v_weight_, kVEps), options_.types.values);
    }
  }

  CacheImage empty_cache(TensorType type) const {
    return {type, shape_.size, paging_.cache_elements()};
  }

  void check_cache(Target& target, const std::string& what, TensorType type,
                   const std::vector<uint8_t>& bytes, const std::vector<Expected>& expected) const {
    CacheImage cache = empty_cache(type);
    cache.bytes() = bytes;
    std::vector<float> written(paging_.cache_elements());
    for (const Expected& e : expected) written[e.index] = cache.get(e.index);
    if (!expected.empty()) target.expect_close(what, written, shape_.size, expected, kF16);
    for (const Expected& e : expected) cache.erase(e.index);
    target.expect(cache.bytes() == empty_cache(type).bytes(),
                  "other " + what + " were overwritten");
  }

  HeadShape shape_;
  Options options_;
  int cols_;
  Random random_;
  Paging paging_;
  std::vector<float> qkv_, bias_, q_weight_, k_weight_, v_weight_, frequencies_;
  std::vector<Expected> queries_, keys_, values_;
};

TEST_CASE("rope: each kernel once" * doctest::test_suite("quick")) {
  Rotary({4, 2, 128}, {{62, 4}, {0, 1}}, {RopePairs::kSplit, true, true, true}).check();
  Rotary({3, 1, 64}, {{62, 4}, {0, 1}}, {RopePairs::kAdjacent}).check();
  Rotary({2, 1, 256}, {{62, 4}, {0, 1}}, {}).check();
  for (const RopePairs pairs : {RopePairs::kSplit, RopePairs::kAdjacent})
    Rotary({4, 2, 128}, {{62, 4}, {0, 1}}, {.pairs = pairs, .types = kQuantisedCaches[0]}).check();
}

TEST_CASE("rope: normed values and short rows" * doctest::test_suite("quick")) {
  for (const Form form : {Form::kQkv, Form::kQk, Form::kQkShared, Form::kQ})
    Rotary({4, 2, 512}, {{62, 4}, {0, 1}}, {.k_norm = true, .v_norm = true, .form = form}).check();
}

TEST_CASE("rope: every form of row" * doctest::test_suite("rope")) {
  for (const Form form : {Form::kQkv, Form::kQk, Form::kQkShared, Form::kQ})
    for (const HeadShape shape :
         {HeadShape{9, 3, 64}, HeadShape{8, 2, 128}, HeadShape{8, 4, 256}, HeadShape{16, 1, 512}})
      for (const CacheTypes types : {CacheTypes{}, kQuantisedCaches[0]}) {
        Rotary(shape, {{60, 7}, {127, 1}},
               {RopePairs::kSplit, false, true, true, 1, types, true, form})
            .check();
        Rotary(shape, {{63, 2}},
               {RopePairs::kAdjacent, true, false, true, 1.14F, types, false, form})
            .check();
      }
}

TEST_CASE("rope: every pair of cache types" * doctest::test_suite("rope")) {
  for (const CacheTypes types : kQuantisedCaches)
    for (const RopePairs pairs : {RopePairs::kSplit, RopePairs::kAdjacent})
      for (const HeadShape shape :
           {HeadShape{9, 3, 64}, HeadShape{8, 2, 128}, HeadShape{6, 2, 256}}) {
        Rotary(shape, {{60, 7}, {0, 2}, {127, 1}}, {.pairs = pairs, .types = types}).check();
        Rotary(shape, {{5, 70}}, {pairs, true, true, true, 1.14F, types}).check();
      }
}

TEST_CASE("rope: Q8_0 keys with a subnormal scale, or none" * doctest::test_suite("rope")) {
  for (const float gain : {1e-4F, 1e-7F, 0.0F})
    Rotary({2, 1, 128}, {{62, 9}}, {.gain = gain, .types = kQuantisedCaches[0]}).check();
}

TEST_CASE("rope: every option" * doctest::test_suite("rope")) {
  for (const HeadShape shape : {HeadShape{9, 3, 64}, HeadShape{8, 2, 128}, HeadShape{6, 2, 256}})
    for (int bits = 0; bits < 32; ++bits) {
      const auto on = [&](int bit) { return (bits >> bit & 1) != 0; };
      Rotary(shape, {{60, 7}, {0, 2}, {127, 1}},
             {on(0) ? RopePairs::kSplit : RopePairs::kAdjacent, on(1), on(2), on(3),
              on(4) ? 1.14F : 1})
          .check();
    }
}

TEST_CASE("rope: RoPE on only the first columns" * doctest::test_suite("rope")) {
  for (const RopePairs pairs : {RopePairs::kSplit, RopePairs::kAdjacent}) {
    for (const CacheTypes types : {CacheTypes{}, kQuantisedCaches[0], kQuantisedCaches[3]})
      Rotary({6, 2, 256}, {{60, 7}, {127, 1}},
             {.pairs = pairs, .k_norm = true, .gain = 1.14F, .types = types, .unrotated = 192})
          .check();
    Rotary({4, 2, 64}, {{5, 70}}, {.pairs = pairs, .q_norm = true, .unrotated = 48}).check();
  }
}

TEST_CASE("rope: decoding in one op gives the bits of two" * doctest::test_suite("rope")) {
  const std::vector<Chunk> chunks = {{0, 1}, {63, 1}, {64, 1}, {700, 1}};
  for (const HeadShape shape :
       {HeadShape{9, 3, 64}, HeadShape{20, 1, 128}, HeadShape{12, 2, 256}, HeadShape{16, 1, 512}})
    for (const CacheTypes types : {CacheTypes{}, kQuantisedCaches[0], kQuantisedCaches[3]}) {
      for (const Form form : {Form::kQkv, Form::kQk, Form::kQkShared, Form::kQ})
        Rotary(shape, chunks, {RopePairs::kSplit, false, true, true, 1, types, true, form})
            .check_fused();
      Rotary(shape, chunks, {RopePairs::kAdjacent, true, false, false, 1.14F, types}).check_fused();
    }
  Rotary({12, 2, 256}, chunks, {.q_norm = true, .unrotated = 192}).check_fused();
}

TEST_CASE("rope: M-RoPE follows the grids of images, and later tokens close up") {
  const std::vector<ImageRange> images = {{3, 12, 4}, {15, 35, 5}, {60, 30, 15}};
  const std::vector<Chunk> chunks = {{7, 70}, {90, 3}, {500, 1}};
  Rotary({4, 2, 128}, chunks, {.sections = {20, 20}, .images = images}).check();
  Rotary({2, 1, 256}, chunks, {.unrotated = 192, .sections = {11, 10}, .images = images}).check();
}

TEST_CASE("rope: far positions, long chunks and many heads" * doctest::test_suite("rope")) {
  Rotary({2, 1, 64}, {{131'000, 70}}, {}).check();
  Rotary({7, 1, 128}, {{5, 513}, {900, 1}}, {RopePairs::kAdjacent, true}).check();
  Rotary({64, 8, 128}, {{63, 2}}, {RopePairs::kSplit, false, true, true}).check();
}

}  // namespace
}  // namespace tessera::test
