// Layers give a token the bits of one-token decoding, whatever drafts came with it or before it.
// Every pass is replayed from the graph of the first one with as many rows.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "kernels/hyper_connections/ngram_history.h"
#include "kernels/linear_attention/delta_head.h"
#include "kernels/sparse_attention/block_keys.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

constexpr int kLength = 144;
constexpr int kContext = 192;
constexpr int kPages = pages_for(kContext);  // For each slot.

// A sequence below kShortDrafts + 1 accepts as many drafts as its number at each edge, so that the
// accepted ones end before, at and after a multiple of 64 and of 128. The last has the most drafts.
constexpr int kEdges[] = {60, 124};
constexpr int kShortDrafts = 7;
constexpr int kSequences = kShortDrafts + 2;
constexpr int kPlainSlot = kSequences, kIdleSlot = kSequences + 1, kSlots = kSequences + 2;
constexpr int kRaggedRows = 16;  // An idle span pads a ragged pass to a multiple of this.
constexpr int kMaxRows = 80;

using Floats = std::vector<float>;

// Device memory for a layer, which stays where it is, as graphs need.
class Memory {
 public:
  explicit Memory(Target& target) : target_(target) {}

  Device& device() const { return target_.device(); }

  template <class T = void>
  T* poisoned(size_t bytes) {
    return static_cast<T*>(buffers_.emplace_back(target_.guarded(nullptr, bytes)).get());
  }
  float* holding(const Floats& values) {
    return static_cast<float*>(
        buffers_.emplace_back(target_.guarded(values.data(), sizeof(float) * values.size())).get());
  }
  float* weights(size_t count) { return holding(random_.normals(count, 0.5F)); }
  Norm norm(int cols) { return {weights(cols), 1e-6F}; }
  void* activations(int cols) { return poisoned(device().activation_bytes(kMaxRows, cols)); }
  KvLayer cache(size_t page_bytes, bool values = false) {
    void* keys = poisoned(page_bytes * kSlots * kPages);
    return {keys, values ? poisoned(page_bytes * kSlots * kPages) : keys, kSlots * kPages};
  }

 private:
  Target& target_;
  Random random_{5};
  std::vector<Buffer> buffers_;
};

using Forward = std::function<void(const Batch&, StateLayer, Tensor x, Tensor out)>;

struct Layer {
  std::string name;
  HeadShape shape = {1, 1, 64};
  int cols = 0, out_cols = 0;
  size_t state_bytes = 0, log_bytes = 0;
  std::function<Forward(Memory&)> load;
  bool shares_log = false;  // Among several ops, so that a draft's entries are not side by side.
};

// All sequences have the same tokens. Their rejected drafts are others.
class Decoder {
 public:
  Decoder(Target& target, const Layer& layer) : target_(target), layer_(layer) {
    target.device().reserve(kMaxRows);
    target.set_phase(Phase::kDecode);
  }

  void check() {
    for (int position = 0; position < kLength + kMaxDrafts; ++position) {
      add_span({.slot = kPlainSlot, .position = position}, 0, 0);
      plain_.push_back(run_pass());
      target_.expect(std::ranges::all_of(plain_.back(), [](float x) { return std::isfinite(x); }),
                     fmt::format("position {} is not finite", position));
    }
    std::vector<Sequence> sequences;
    sequences.reserve(kSequences);
    for (int slot = 0; slot < kSequences; ++slot) sequences.push_back({.slot = slot});
    for (int round = 0; !sequences.empty(); ++round) {
      run_round(sequences, round % 5 != 0);
      std::erase_if(sequences, [](const Sequence& s) { return s.position >= kLength; });
    }
    states_.read();
    logs_.read();
  }

 private:
  struct Sequence {
    int slot = 0;
    int position = 0;
    int state = slot;
    std::optional<int> accepted;  // Of the last span, if it had drafts.
    int drafted_spans = 0;
  };

  struct Verdict {
    int32_t position, accepted;
  };

  struct Drafts {
    int count = 0, accepted = 0;
  };

  static bool at_edge(const Sequence& s) {
    return s.slot <= kShortDrafts && std::ranges::count(kEdges, s.position) > 0;
  }

  Drafts choose_drafts(Sequence& s) {
    if (s.slot > kShortDrafts) return {kMaxDrafts, s.drafted_spans++ % (kMaxDrafts + 1)};
    if (at_edge(s)) return {kShortDrafts, s.slot};
    Drafts drafts{random_.below(kShortDrafts + 1)};
    drafts.accepted = std::max(drafts.count - random_.below(3), 0);
    for (const int edge : kEdges)
      if (s.position < edge) drafts.accepted = std::min(drafts.accepted, edge - 1 - s.position);
    return drafts;
  }

  void run_round(std::vector<Sequence>& sequences, bool drafting) {
    std::ranges::rotate(sequences, sequences.begin() + 1);
    std::vector<int> positions;  // Of each row, or -1 for a rejected one.
    for (Sequence& s : sequences) {
      if (!drafting && at_edge(s)) continue;
      const auto [count, accepted] = drafting ? choose_drafts(s) : Drafts{};
      add_span(s, count, accepted);
      for (int i = 0; i <= count; ++i) positions.push_back(i <= accepted ? s.position + i : -1);
      s.position += 1 + accepted;
      s.accepted = count > 0 ? std::optional(accepted) : std::nullopt;
    }
    if (positions.empty()) return;
    const Floats out = run_pass();
    for (size_t row = 0; row < positions.size(); ++row) {
      const auto first = out.begin() + row * layer_.out_cols;
      if (positions[row] >= 0)
        target_.expect(same_bits(Floats(first, first + layer_.out_cols), plain_[positions[row]]),
                       fmt::format("position {} differs, in row {}", positions[row], row));
    }
    for (Sequence& s : sequences) forget_unneeded(s);
  }

  // Poisons the log, but for the accepted drafts. Without any, goes on from a copy of the state.
  void forget_unneeded(Sequence& s) {
    const auto poison = [&](uint8_t* at, size_t bytes) {
      target_.device().upload(at, std::vector<uint8_t>(bytes, 0xff).data(), bytes);
    };
    if (layer_.state_bytes == 0) return;
    const size_t needed = s.accepted.value_or(0) * layer_.log_bytes;
    if (needed == 0 || !layer_.shares_log)
      poison(logs_.data() + s.slot * log_stride() + needed, log_stride() - needed);
    if (needed > 0) return;
    uint8_t* old = states_.data() + s.state * layer_.state_bytes;
    s.state = (s.state + kSlots) % (2 * kSlots);
    target_.device().copy(states_.data() + s.state * layer_.state_bytes, old, layer_.state_bytes);
    poison(old, layer_.state_bytes);
  }

  // Only the device knows the position and the verdict.
  void add_span(const Sequence& s, int drafts, int accepted) {
    const int offset = s.slot % 3 - 1;
    const int unverified = std::min(s.position, s.accepted.value_or(0));
    Verdict* verdict = verdicts_.data() + s.slot;
    const Verdict known{s.position - offset, s.accepted.value_or(-1)};
    target_.device().upload(verdict, &known, sizeof(known));
    spans_.push_back({.position = s.position - unverified,
                      .tokens = 1 + drafts,
                      .pages = pages_of(s.slot),
                      .window_pages = pages_of(s.slot),
                      .state = s.state,
                      .slot = s.slot,
                      .device_position = &verdict->position,
                      .unverified = unverified,
                      .device_offset = offset,
                      .drafts = drafts,
                      .accepted = s.accepted ? &verdict->accepted : nullptr});
    for (int i = 0; i <= drafts; ++i) {
      const auto token = tokens_.begin() + (i <= accepted ? s.position + i : i) * layer_.cols;
      std::transform(token, token + layer_.cols, std::back_inserter(rows_),
                     [&](float x) { return i <= accepted ? x : 1 - 2 * x; });
    }
  }

  Floats run_pass() {
    int rows = static_cast<int>(rows_.size()) / layer_.cols;
    const bool ragged = rows > std::ssize(spans_);
    if (const int idle = ragged ? -rows & (kRaggedRows - 1) : 0; idle > 0) {
      spans_.push_back(
          {0, idle, pages_of(kIdleSlot), pages_of(kIdleSlot), kIdleSlot, {}, kIdleSlot});
      rows += idle;
      rows_.resize(static_cast<size_t>(rows) * layer_.cols);
    }
    x_.write(rows_);
    out_.write(Floats(static_cast<size_t>(rows) * layer_.out_cols, NAN));
    batch_->assign(spans_);
    target_.device().replay(first_key_ + 2 * rows + (ragged ? 1 : 0), [&] {
      forward_(*batch_, {states_.data(), layer_.state_bytes, logs_.data(), log_stride()},
               {x_.data(), rows, layer_.cols}, {out_.data(), rows, layer_.out_cols});
    });
    spans_.clear();
    rows_.clear();
    Floats out = out_.read();
    out.resize(static_cast<size_t>(rows) * layer_.out_cols);
    return out;
  }

  size_t log_stride() const { return kMaxDrafts * layer_.log_bytes; }
  std::span<const int32_t> pages_of(int slot) const {
    return std::span(pages_).subspan(slot * kPages, kPages);
  }

  static inline uint64_t next_key = 0xd7af7000;  // A target keeps its graphs.

  Target& target_;
  const Layer& layer_;
  uint64_t first_key_ = next_key += 4 * kMaxRows;
  Random random_{9};
  Floats tokens_ = random_.normals(static_cast<size_t>(kContext) * layer_.cols);
  std::vector<int32_t> pages_ = random_.permutation(kSlots * kPages);
  std::vector<Floats> plain_;  // By position.

  Memory memory_{target_};
  Forward forward_ = layer_.load(memory_);
  std::unique_ptr<Batch> batch_ =
      target_.device().create_batch(layer_.shape, {kMaxRows, kSlots, kContext, kMaxRows});
  Array<uint8_t> states_{target_, 2 * kSlots* layer_.state_bytes};
  Array<uint8_t> logs_{target_, kSlots* log_stride()};
  Array<Verdict> verdicts_{target_, kSlots};
  TestTensor x_{target_, kMaxRows, layer_.cols}, out_{target_, kMaxRows, layer_.out_cols};

  std::vector<BatchSpan> spans_;
  Floats rows_;
};

void check(const Layer& layer, Where where = Where::kEverywhere) {
  for_each_target(layer.name, [&](Target& target) { Decoder(target, layer).check(); }, where);
}

Layer delta_net(DeltaShape shape) {
  const int z = shape.conv_width(), width = shape.value_width(), heads = shape.value_heads;
  const auto load = [=](Memory& memory) -> Forward {
    const DeltaNet net{.shape = shape,
                       .conv = memory.weights(static_cast<size_t>(z) * kDeltaTaps),
                       .decay_rate = memory.holding(Floats(heads, -0.05F)),
                       .decay_bias = memory.weights(heads),
                       .norm = memory.norm(kDeltaHeadSize)};
    return [=, &device = memory.device(), result = memory.activations(width)](
               const Batch& batch, StateLayer state, Tensor x, Tensor out) {
      const DeltaInputs inputs{columns(x, 0, z), columns(x, z, width), columns(x, z + width, heads),
                               columns(x, z + width + heads, heads)};
      device.run(DeltaNetOp{net, inputs, state, batch, nullptr, {result, x.rows, width}});
      device.run(FromActivationsOp{{result, x.rows, width}, out});
    };
  };
  return {.name = fmt::format("a delta net of {} heads", heads),
          .cols = z + width + 2 * heads,
          .out_cols = width,
          .state_bytes = shape.state_bytes(),
          .log_bytes = delta_log_bytes(shape),
          .load = load};
}

Layer ngrams(int taps, int dilation) {
  constexpr int kWidth = 20, kAll = kStreams * kWidth;
  const NgramLayer shape{.taps = taps, .dilation = dilation};
  const auto load = [=](Memory& memory) -> Forward {
    NgramLayer loaded = shape;
    for (Norm* norm : {&loaded.key_norm, &loaded.query_norm, &loaded.convolution_norm})
      *norm = memory.norm(kAll);
    loaded.kernel = memory.weights(size_t{kAll} * taps);
    float* gates = memory.weights(size_t{kMaxRows} * kStreams);
    float* branch = memory.holding(Floats(size_t{kMaxRows} * kWidth, 1));
    Device& device = memory.device();
    void* workspace = memory.poisoned(device.workspace_bytes(GatedHcWorkspace{kMaxRows, kWidth}));
    return [=, &device](const Batch& batch, StateLayer state, Tensor x, Tensor out) {
      NgramLayer layer = loaded;
      layer.key = columns(x, 0, kAll);
      layer.value = columns(x, kAll, kWidth);
      layer.state = state;
      const HyperConnections streams{
          out, {gates, x.rows, kStreams}, {branch, x.rows, kWidth}, true};
      device.run(NgramOp{streams, layer, batch, workspace});
    };
  };
  return {.name = fmt::format("n-grams with a history of {}", shape.history()),
          .cols = kAll + kWidth,
          .out_cols = kAll,
          .state_bytes = shape.state_bytes(kWidth),
          .log_bytes = ngram_log_bytes(kWidth),
          .load = load};
}

// Dense, or with Flash-Next's blocks of `ratio` tokens.
Layer attention(HeadShape shape, std::optional<int> ratio) {
  constexpr int kIndexHeads = 2;
  const int width = shape.heads * shape.size, qkv = width + 2 * shape.kv_heads * shape.size;
  const auto load = [=](Memory& memory) -> Forward {
    const HeadTransform transform{.frequencies = memory.weights(shape.size / 2)};
    const BlockIndexer indexer{.heads = kIndexHeads,
                               .size = kPooledKeySize,
                               .ratio = ratio.value_or(1),
                               .top = 16 / ratio.value_or(1),
                               .key_norm = memory.norm(kPooledKeySize)};
    const KvLayer cache =
        memory.cache(shape.kv_heads * cache_block_bytes(TensorType::F16, shape.size), true);
    const KvLayer pooled = memory.cache(indexer.page_bytes());
    void* workspace = memory.poisoned(kMaxRows * indexer.workspace_bytes());
    return [=, &device = memory.device(), queries = memory.activations(width),
            result = memory.activations(width)](const Batch& batch, StateLayer state, Tensor x,
                                                Tensor out) {
      AttentionOptions options{.scale = 0.1F};
      if (ratio) {
        const Slice index_queries = columns(x, qkv + kPooledKeySize, kIndexHeads * kPooledKeySize);
        device.run(PoolKeysOp{indexer, columns(x, qkv, kPooledKeySize), batch, state, pooled});
        device.run(SelectBlocksOp{indexer, index_queries, batch, pooled, cache, workspace,
                                  options.selected});
      }
      device.run(RopeAttentionOp{columns(x, 0, qkv),
                                 transform,
                                 options,
                                 batch,
                                 cache,
                                 {queries, x.rows, width},
                                 {result, x.rows, width}});
      device.run(FromActivationsOp{{result, x.rows, width}, out});
    };
  };
  const size_t bytes = ratio ? sizeof(OpenBlock) : 0;
  return {fmt::format("attention with blocks of {}", ratio.value_or(0)),
          shape,
          qkv + (1 + kIndexHeads) * kPooledKeySize,
          width,
          bytes,
          bytes,
          load};
}

// DeepSeek-V4's attention. A second compressor is the indexer's. All inputs share their columns.
Layer compressed_attention(const std::vector<Compressor>& shapes) {
  constexpr HeadShape kShape{2, 1, kLatentHeadSize, 16};
  constexpr int kWidth = kShape.heads * kShape.size, kTop = 12;
  size_t bytes = 0;
  for (const Compressor& shape : shapes) bytes += shape.state_bytes();
  const auto load = [=](Memory& memory) -> Forward {
    const float* frequencies = memory.weights(kRopeColumns / 2);
    std::vector<Compression> loaded;
    for (Compressor own : shapes) {
      own.bias = memory.weights(static_cast<size_t>(own.ratio) * own.input_width());
      own.norm = memory.norm(own.width);
      own.frequencies = frequencies;
      loaded.push_back({.compressor = own, .cache = memory.cache(own.page_bytes())});
    }
    const KvLayer window = memory.cache(cache_block_bytes(TensorType::F16, kShape.size));
    const Norm norm = memory.norm(kShape.size);
    float* cos_sin = memory.weights(size_t{kMaxRows} * kRopeColumns);
    auto* counts = memory.poisoned<int32_t>(sizeof(int32_t) * kMaxRows * (1 + kTop));
    const std::array buffers{memory.activations(kWidth), memory.activations(kWidth),
                             memory.activations(kWidth)};
    return [=, &device = memory.device()](const Batch& batch, StateLayer state, Tensor x,
                                          Tensor out) {
      std::vector<Compression> jobs = loaded;
      for (size_t offset = 0; Compression & job : jobs) {
        job.values = columns(x, 0, job.compressor.input_width());
        job.gates = columns(x, 4, job.compressor.input_width());
        job.state = state_from(state, offset, offset, bytes);
        offset += job.compressor.state_bytes();
      }
      const Slice row = columns(x, 0, kShape.size);
      const Activations queries{buffers[0], x.rows, kWidth}, result{buffers[1], x.rows, kWidth};
      const Activations small{buffers[2], x.rows, kShape.size};
      device.run(RopeTableOp{frequencies, batch, {cos_sin, x.rows, kRopeColumns}});
      device.run(CacheKeysOp{{row, norm, small, row, norm, cos_sin, window, jobs}, batch});
      device.run(RopeQueriesOp{{cos_sin, columns(x, 4, kWidth), 1e-6F, queries, row, small}});
      SelectedKeys selected{jobs[0].cache, jobs[0].compressor.ratio};
      if (jobs.size() > 1) {
        const Slice weights = columns(x, 0, kShape.size / kIndexHeadSize);
        const Indexer indexer{small, weights, jobs[1].cache, selected.ratio, kTop};
        device.run(SelectRowsOp{indexer, batch, counts + kMaxRows, counts});
        selected = {selected.cache, selected.ratio, counts + kMaxRows, counts, kTop};
      }
      device.run(AttentionOp{queries, {0.02F, nullptr, selected, cos_sin}, batch, window, result});
      device.run(FromActivationsOp{result, out});
    };
  };
  return {fmt::format("compressors of ratio {}", shapes[0].ratio),
          kShape,
          kWidth + 4,
          kWidth,
          bytes,
          bytes,
          load,
          shapes.size() > 1};
}

TEST_SUITE_BEGIN("rollback");

TEST_CASE("rollback: the delta net") {
  check(delta_net({1, 2}));
  if (has_gpu()) check(delta_net({16, 48}), Where::kGpus);
}

TEST_CASE("rollback: n-grams, with a history longer and shorter than the drafts") {
  check(ngrams(4, 3));
  check(ngrams(2, 1));
}

TEST_CASE("rollback: dense attention") {
  check(attention({2, 1, 64}, std::nullopt));
  if (has_gpu()) check(attention({24, 4, 256}, std::nullopt), Where::kGpus);
}

TEST_CASE("rollback: pooled keys and the blocks chosen by them") {
  check(attention({2, 1, 64}, 4));
  if (has_gpu()) check(attention({24, 2, 256}, 4), Where::kGpus);
}

TEST_CASE("rollback: compressors and the rows chosen by them") {
  check(compressed_attention({{4, kLatentHeadSize, true}, {4, kIndexHeadSize, true}}));
  check(compressed_attention({{128, kLatentHeadSize}}));
}

TEST_CASE("rollback: a batch refuses drafts that ops could not log") {
  for_each_target("bad drafts", [](Target& target) {
    const std::vector<int32_t> pages(kPages);
    const std::array checkpoints{StateCheckpoint{kCheckpointTokens, 1}};
    const auto batch = target.device().create_batch({1, 1, 64}, {32, 1, kContext, 32});
    const auto refused = [&](int tokens, int drafts, std::span<const StateCheckpoint> asked = {}) {
      const BatchSpan span{.position = 126,
                           .tokens = tokens,
                           .pages = pages,
                           .checkpoints = asked,
                           .drafts = drafts};
      CHECK_THROWS_AS(batch->assign({&span, 1}), std::runtime_error);
    };
    refused(4, 3);
    target.set_phase(Phase::kDecode);
    refused(4, 4);
    refused(4, -1);
    refused(kMaxDrafts + 2, kMaxDrafts + 1);
    refused(4, 3, checkpoints);
  });
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::test
