// RoPE tables, queries, the window's rows and compressed rows, against their formulas in float64.
#include "kernels/sparse_attention/compressor_ops.h"

#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <list>
#include <numeric>

#include "kernels/quant/half.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

constexpr HeadShape kShape{.heads = 4, .kv_heads = 1, .size = kLatentHeadSize, .window = 16};
constexpr float kEps = 0.1F;
constexpr uint16_t kUnwritten = 0xffff;

using Row = std::vector<double>;

std::vector<float> frequencies() {
  std::vector<float> values(kRopeColumns / 2);
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = std::pow(160000.0F, -static_cast<float>(i) / 32);
  return values;
}

Row normed(Row x, const float* weight) {
  const double mean =
      std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / static_cast<double>(x.size());
  for (size_t i = 0; i < x.size(); ++i)
    x[i] *= (weight != nullptr ? weight[i] : 1) / std::sqrt(mean + kEps);
  return x;
}

Row rotated(Row x, int position) {
  double* pair = &x[x.size() - kRopeColumns];
  for (const float frequency : frequencies()) {
    const double angle = static_cast<float>(position) * frequency;
    const double first = pair[0] * std::cos(angle) - pair[1] * std::sin(angle);
    pair[1] = pair[0] * std::sin(angle) + pair[1] * std::cos(angle);
    pair[0] = first;
    pair += 2;
  }
  return x;
}

// A few roundings in f32, on the scale of the row's largest value, and perhaps one to f16.
void append(std::vector<Expected>& expected, size_t index, const Row& row) {
  const double noise = 1e-5 * std::abs(std::ranges::max(row, {}, [](double x) { return x * x; }));
  for (const double value : row)
    expected.push_back({index++, value, {noise, noise + 0x1p-11 * std::abs(value)}});
}

// An F16 cache must hold what is expected, and nothing else may have been written.
void expect_cache(Target& target, const std::string& what, const std::vector<uint16_t>& cache,
                  int width, const std::vector<Expected>& expected) {
  std::vector<float> values(cache.size());
  for (const Expected& e : expected) values[e.index] = f16_to_float(cache[e.index]);
  target.expect_close(what, values, width, expected, kF16);
  target.expect(cache.size() - std::ranges::count(cache, kUnwritten) == expected.size(),
                "wrote beside the " + what);
}

void check_queries(int heads, int index_heads, const std::vector<Chunk>& chunks) {
  Random random(heads);
  const Paging paging(random, {heads, 1, kLatentHeadSize}, chunks);
  std::vector<int> positions;
  for (const Chunk& chunk : chunks)
    for (int position = chunk.position; position < chunk.end(); ++position)
      positions.push_back(position);
  const auto rows = static_cast<int>(positions.size());
  const int width = heads * kLatentHeadSize;
  const int index_width = index_heads * kIndexHeadSize;
  const int cols = 4 + width + index_width;
  const std::vector<float> x = random.normals(static_cast<size_t>(rows) * cols, 0.5F);

  std::vector<Expected> angles;
  std::vector<Expected> queries;
  std::vector<Expected> index_queries;
  for (size_t row = 0; row < positions.size(); ++row) {
    Row ones(kRopeColumns);
    for (int i = 0; i < kRopeColumns; i += 2) ones[i] = 1;
    append(angles, angles.size(), rotated(ones, positions[row]));
    const float* from = &x[row * cols + 4];
    for (int head = 0; head < heads; ++head, from += kLatentHeadSize)
      append(queries, queries.size(),
             rotated(normed({from, from + kLatentHeadSize}, nullptr), positions[row]));
    for (int head = 0; head < index_heads; ++head, from += kIndexHeadSize)
      append(index_queries, index_queries.size(),
             rotated({from, from + kIndexHeadSize}, positions[row]));
  }

  for_each_target(fmt::format("{} + {} heads, {} rows", heads, index_heads, rows), [&](Target& t) {
    const auto batch = t.device().create_batch({heads, 1, kLatentHeadSize}, paging.limits);
    batch->assign(paging.spans);
    const Array<float> rates(t, frequencies());
    const TestTensor cos_sin(t, rows, kRopeColumns);
    const TestTensor input(t, x, cols);
    const TestActivations out(t, rows, width);
    const TestActivations index_out(t, rows, index_width);
    t.device().run(RopeTableOp{rates.data(), *batch, cos_sin});
    t.device().run(RopeQueriesOp{{cos_sin.data(), columns(input, 4, width), kEps, out,
                                  columns(input, 4 + width, index_width), index_out}});
    t.expect_close("turns", cos_sin.read(), kRopeColumns, angles, kF32);
    t.expect_close("queries", out.read(), width, queries, t.promise().activation_precision);
    if (index_heads > 0)
      t.expect_close("the indexer's queries", index_out.read(), index_width, index_queries,
                     t.promise().activation_precision);
  });
}

// Some tokens of a sequence in a step.
struct Piece {
  int sequence, position, tokens, state;
  std::vector<StateCheckpoint> checkpoints;
};
using Steps = std::vector<std::vector<Piece>>;

// One layer's inputs for whole sequences, and what its caches must come to hold.
class Layer {
 public:
  Layer(std::vector<Compressor> compressors, std::vector<int> lengths, int latent = 32,
        float gate_deviation = 2)
      : compressors_(std::move(compressors)), lengths_(std::move(lengths)), latent_(latent) {
    cols_ = latent_ + kLatentHeadSize + 1;  // No row starts on a vector's edge.
    for (const Compressor& compressor : compressors_) {
      starts_.push_back(cols_);
      cols_ += 2 * compressor.input_width();
    }
    Random random(cols_);
    bias_ = random.normals(size_t{2} * kCheckpointTokens * kLatentHeadSize, gate_deviation);
    weight_ = random.normals(latent_ + kLatentHeadSize);
    for (const int length : lengths_)
      inputs_.push_back(random.normals(static_cast<size_t>(length) * cols_));
    pages_ = random.permutation(pool_pages());
    window_pages_ = random.permutation(pool_pages());
    expected_.resize(compressors_.size() + 1);
    for (size_t sequence = 0; sequence < lengths_.size(); ++sequence) predict(sequence);
  }

  // Every sequence in chunks, the later ones out of step with the first.
  Steps in_chunks(int tokens) const {
    Steps steps;
    for (int sequence = 0; sequence < std::ssize(lengths_); ++sequence)
      for (int position = 0, step = sequence; position < lengths_[sequence]; ++step) {
        const int count = std::min(position == 0 ? std::max(tokens - sequence, 1) : tokens,
                                   lengths_[sequence] - position);
        steps.resize(std::max<size_t>(steps.size(), step + 1));
        steps[step].push_back({sequence, position, count, kStates - 1 - sequence, {}});
        position += count;
      }
    return steps;
  }

  // Each way to cut up the sequences must be right, and all must give the same bits.
  void check(const std::vector<Steps>& ways, Where where = Where::kEverywhere) const {
    const auto test = [&](Target& target) {
      const Caches first = run(target, ways.front());
      expect_cache(target, "window's rows", first.back(), kLatentHeadSize, expected_.back());
      for (size_t i = 0; i < compressors_.size(); ++i)
        expect_cache(target, "compressed rows", first[i], compressors_[i].width, expected_[i]);
      for (const Phase phase : kPhases) {
        target.set_phase(phase);
        for (size_t way = phase == Phase::kPrefill ? 1 : 0; way < ways.size(); ++way)
          target.expect(run(target, ways[way]) == first, fmt::format("way {} differs", way));
      }
    };
    for_each_target(fmt::format("{} columns, {} tokens first", cols_, lengths_.front()), test,
                    where);
  }

 private:
  using Caches = std::vector<std::vector<uint16_t>>;  // The window's is last.

  static constexpr int kStates = 6;
  static constexpr size_t kStateBytes = 32 << 10;  // For each compressor, in each state slot.

  int longest() const { return std::ranges::max(lengths_); }
  int pool_pages() const { return static_cast<int>(lengths_.size()) * pages_for(longest()); }
  std::span<const int32_t> table(const std::vector<int32_t>& pages, size_t sequence) const {
    return std::span(pages).subspan(sequence * pages_for(longest()), pages_for(longest()));
  }
  const float* input(size_t sequence, int position) const {
    return inputs_[sequence].data() + static_cast<size_t>(position) * cols_;
  }

  void predict(size_t sequence) {
    for (int position = 0; position < lengths_[sequence]; ++position) {
      const float* row = input(sequence, position) + latent_;
      const size_t page = table(window_pages_, sequence)[position / kPageTokens];
      append(expected_.back(), (page * kPageTokens + position % kPageTokens) * kLatentHeadSize,
             rotated(normed({row, row + kLatentHeadSize}, &weight_[1]), position));
    }
    for (size_t i = 0; i < compressors_.size(); ++i) {
      const int ratio = compressors_[i].ratio;
      for (int row = 0; row < lengths_[sequence] / ratio; ++row) {
        const size_t page = table(pages_, sequence)[page_of_row(row, ratio)];
        append(expected_[i],
               (page * page_rows(ratio) + slot_of_row(row, ratio)) * compressors_[i].width,
               rotated(normed(pooled(i, sequence, row), &weight_[2 + i]), row * ratio));
      }
    }
  }

  Row pooled(size_t index, size_t sequence, int block) const {
    const Compressor& c = compressors_[index];
    Row row(c.width);
    for (int col = 0; col < c.width; ++col) {
      double total = 0;
      const auto add = [&](int of_block, int column) {
        for (int token = 0; token < c.ratio; ++token) {
          const float* from = input(sequence, of_block * c.ratio + token) + starts_[index] + column;
          const double weight =
              std::exp(double{from[c.input_width()] + bias_[token * c.input_width() + column]});
          total += weight;
          row[col] += weight * *from;
        }
      };
      if (c.overlap && block > 0) add(block - 1, col);
      add(block, c.overlap ? c.width + col : col);
      row[col] /= total;
    }
    return row;
  }

  // What a device holds of the layer.
  struct Memory {
    Array<float> rates, bias, weight;
    Array<uint8_t> state;
    TestTensor x, cos_sin;
    Array<uint8_t> latent;
    std::list<Array<uint16_t>> caches;
  };

  Caches run(Target& target, const Steps& steps) const {
    const int most = std::reduce(lengths_.begin(), lengths_.end());
    Memory memory{{target, frequencies()},
                  {target, bias_},
                  {target, weight_},
                  {target, kStates * kMaxCompressions * kStateBytes},
                  {target, most, cols_},
                  {target, most, kRopeColumns},
                  {target, target.device().activation_bytes(most, latent_)},
                  {}};
    for (const Compressor& compressor : compressors_)
      memory.caches.emplace_back(target, pool_pages() * compressor.page_bytes() / 2);
    memory.caches.emplace_back(target, pool_pages() * size_t{kPageTokens} * kLatentHeadSize);
    const auto batch = target.device().create_batch(
        kShape, {most, static_cast<int>(lengths_.size()), longest(), most});
    target.device().reserve(most);  // Drops the graphs of other runs.

    for (const std::vector<Piece>& step : steps) {
      std::vector<BatchSpan> spans;
      std::vector<float> x;
      for (const auto& [sequence, position, tokens, state, checkpoints] : step) {
        spans.push_back({position, tokens, table(pages_, sequence), table(window_pages_, sequence),
                         state, checkpoints});
        x.insert(x.end(), input(sequence, position), input(sequence, position + tokens));
      }
      const auto rows = static_cast<int>(x.size()) / cols_;
      batch->assign(spans);
      memory.x.write(x);
      const auto ops = [&] { enqueue(target.device(), memory, *batch, rows); };
      const bool replayed = target.phase() == Phase::kDecode && rows == std::ssize(spans);
      replayed ? target.device().replay(rows, ops) : ops();
      if (&step == &steps.front()) check_latent(target, memory, x);
    }
    memory.state.read();
    Caches caches;
    for (const auto& cache : memory.caches) caches.push_back(cache.read());
    return caches;
  }

  void enqueue(Device& device, const Memory& memory, const Batch& batch, int rows) const {
    const Tensor x{memory.x.data(), rows, cols_};
    std::vector<Compression> jobs;
    auto cache = memory.caches.begin();
    for (size_t i = 0; i < compressors_.size(); ++i) {
      Compressor c = compressors_[i];
      c.bias = memory.bias.data();
      c.norm = {memory.weight.data() + 2 + i, kEps};
      c.frequencies = memory.rates.data();
      jobs.push_back({c,
                      columns(x, starts_[i], c.input_width()),
                      columns(x, starts_[i] + c.input_width(), c.input_width()),
                      {memory.state.data() + i * compressors_.front().state_bytes(),
                       kMaxCompressions * kStateBytes},
                      {.keys = cache++->data()}});
    }
    device.run(
        RopeTableOp{memory.rates.data(), batch, {memory.cos_sin.data(), rows, kRopeColumns}});
    device.run(CacheKeysOp{{.latent = columns(x, 0, latent_),
                            .latent_norm = {memory.weight.data(), kEps},
                            .normed_latent = {memory.latent.data(), rows, latent_},
                            .row = columns(x, latent_, kLatentHeadSize),
                            .row_norm = {memory.weight.data() + 1, kEps},
                            .cos_sin = memory.cos_sin.data(),
                            .window = {.keys = cache->data()},
                            .compressions = jobs},
                           batch});
  }

  void check_latent(Target& target, const Memory& memory, const std::vector<float>& x) const {
    std::vector<Expected> expected;
    for (size_t row = 0; row < x.size(); row += cols_)
      append(expected, expected.size(), normed({&x[row], &x[row + latent_]}, weight_.data()));
    const auto rows = static_cast<int>(x.size()) / cols_;
    const TestTensor values(target, rows, latent_);
    target.device().run(FromActivationsOp{{memory.latent.data(), rows, latent_}, values});
    target.expect_close("latents", values.read(), latent_, expected,
                        target.promise().activation_precision);
  }

  std::vector<Compressor> compressors_;
  std::vector<int> lengths_;
  int latent_, cols_;
  std::vector<int> starts_;  // Of each compressor's values, which its gates follow.
  std::vector<float> bias_, weight_;
  std::vector<std::vector<float>> inputs_;
  std::vector<int32_t> pages_, window_pages_;
  std::vector<std::vector<Expected>> expected_;  // As Caches.
};

std::vector<Compressor> with_indexer() {
  return {{4, kLatentHeadSize, true}, {4, kIndexHeadSize, true}};
}
std::vector<Compressor> heavy() { return {{128, kLatentHeadSize, false}}; }

TEST_CASE("compressor: each kernel once" * doctest::test_suite("quick")) {
  check_queries(4, 16, {{62, 4}, {0, 1}});
  const Layer layer(with_indexer(), {70, 9});
  layer.check({layer.in_chunks(33)});
}

TEST_CASE("compressor: queries" * doctest::test_suite("compressor")) {
  check_queries(64, 64, {{1'000'000, 3}, {0, 2}});
  check_queries(64, 0, {{5, 1}});
  check_queries(3, 5, {{60, 127}, {7, 1}});
}

TEST_CASE("compressor: any chunks give the same rows" * doctest::test_suite("compressor")) {
  for (const auto& compressors : {with_indexer(), heavy(), std::vector<Compressor>{}}) {
    const Layer layer(compressors, {643, 130, 3}, 1024);
    layer.check({layer.in_chunks(512), layer.in_chunks(256), layer.in_chunks(127),
                 layer.in_chunks(6), layer.in_chunks(1)});
  }
}

TEST_CASE("compressor: other ratios, and gates far apart" * doctest::test_suite("compressor")) {
  const Layer layer({{16, kIndexHeadSize, false}, {2, kLatentHeadSize, true}}, {100, 41}, 2084, 60);
  layer.check({layer.in_chunks(100), layer.in_chunks(3), layer.in_chunks(1)});
}

TEST_CASE("compressor: resuming from a checkpoint" * doctest::test_suite("compressor")) {
  for (const auto& compressors : {with_indexer(), heavy()}) {
    const Layer layer(compressors, {400});
    const auto resuming = [](int position, int block) -> Steps {
      return {{{0, 0, 126, 3, {}}},
              {{0, 126, 261, 3, {{128, 1}, {256, 0}, {384, 5}}}},
              {{0, position, 400 - position, block, {}}}};
    };
    layer.check({layer.in_chunks(400), resuming(128, 1), resuming(256, 0), resuming(384, 5),
                 resuming(387, 3)});
  }
}

}  // namespace
}  // namespace tessera::test
