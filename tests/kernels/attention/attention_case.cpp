#include "tests/kernels/attention/attention_case.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/quant/half.h"

namespace tessera::test {
namespace {

constexpr int32_t kNowhere = 0x3fff'ff00;

std::string selected_kernel(const Promise& promise, HeadShape shape, const AttentionSetup& setup,
                            Phase phase) {
  if (promise.set == "simd") return "attention/selected-simd";
  if (promise.set == "scalar") return "attention/selected-scalar";
  const Selection selection = setup.selection.value_or(Selection{});
  if ((shape.size == 128 || shape.size == 256) && shape.window == 0 && selection.ratio == 1 &&
      selection.capacity > 0 && !setup.inverse_rope)
    return phase == Phase::kDecode ? "attention/gathered-mma-split" : "attention/gathered-mma";
  if (shape.size != 512 || !setup.values_are_keys) return "attention/selected-scalar";
  if (phase == Phase::kDecode) return "attention/selected-mma-split";
  return promise.set == "hopper" ? "attention/selected-wgmma" : "attention/selected-mma";
}

// A GPU rounds each code times its scale to f16. The oracle's own bound allows for that, but a
// fixed one is the kernel's alone, so its inputs get scales of three bits.
void make_exact_in_f16(std::span<float> head, Random& random) {
  for (size_t first = 0; first < head.size(); first += kCacheGroup) {
    const float largest = 127 * std::floor(random.between(5, 9)) / 1024;
    for (float& value : head.subspan(first, kCacheGroup)) value *= largest;
    head[first] = std::copysign(largest, head[first]);
  }
}

size_t compressed_elements(HeadShape shape, const AttentionSetup& setup, int pages) {
  if (!setup.selection) return 0;
  const size_t rows =
      static_cast<size_t>(pages) * shape.kv_heads * page_rows(setup.selection->ratio);
  return (rows / kPageTokens + 1) * kPageTokens * shape.size;  // A CacheImage has whole blocks.
}

}  // namespace

Attention::Cache::Cache(CacheTypes types, int head_size, size_t elements)
    : keys(elements, NAN),
      values(keys),
      past_keys(types.keys, head_size, elements),
      past_values(types.values, head_size, elements) {}

Attention::Attention(HeadShape shape, const std::vector<Chunk>& chunks, AttentionSetup setup)
    : shape_(shape),
      chunks_(chunks),
      setup_(std::move(setup)),
      size_(shape.size),
      random_(shape.heads + chunks[0].end()),
      live_(random_, shape, live_chunks()),
      appended_(random_, shape, chunks),
      dense_(setup_.types, shape.size, live_.cache_elements()),
      compressed_({}, shape.size, compressed_elements(shape, setup_, appended_.pages)) {
  for (size_t span = 0; span < chunks.size(); ++span) add_span(span);
  checked_rows_ = rows_.size();
  if (setup_.selection)
    for (Row& row : rows_) select(row);
  for (int head = 0; setup_.sinks && head < shape.heads; ++head)
    sinks_.push_back(3 + 4 * random_.normal());
  while (setup_.inverse_rope && cos_sin_.size() < rows_.size() * kRopeColumns) {
    const float angle = random_.between(-3, 3);
    cos_sin_.insert(cos_sin_.end(), {std::cos(angle), std::sin(angle)});
  }
}

Attention& Attention::spoil_from(size_t row) {
  constexpr size_t kLargestTile = 256;
  checked_rows_ = row - kLargestTile;
  for (; row < rows_.size(); ++row)
    std::fill(&qkv_[row * qkv_cols() + q_cols()], qkv_.data() + (row + 1) * qkv_cols(), NAN);
  return *this;
}

void Attention::check(Where where) const {
  const std::vector<Expected> expected = solve();
  for_each_target(
      name(),
      [&](Target& target) {
        for (const Phase phase : kPhases) {
          if (!runs_in(phase, target.promise())) continue;
          target.begin(fmt::format("{}, in {}", name(), name_of(phase)));
          target.set_phase(phase);
          run(target, expected);
        }
      },
      where);
}

// Only decode is replayed. It has no long chunks, and the CPU's scalar kernel serves both phases.
bool Attention::runs_in(Phase phase, const Promise& promise) const {
  constexpr int kMaxDecodeRows = 256;
  if (!setup_.images.empty()) return phase == Phase::kPrefill;
  if (setup_.replayed || phase == Phase::kPrefill)
    return setup_.replayed == (phase == Phase::kDecode);
  return appended_.limits.rows <= kMaxDecodeRows && (promise.gpu || promise.set != "scalar");
}

int Attention::qkv_cols() const {
  if (!reads_pages()) return q_cols();
  return q_cols() + (setup_.values_are_keys ? 1 : 2) * shape_.kv_heads * shape_.size;
}

// The tokens on pages that the chunk does not need.
int Attention::skipped_tokens(const Chunk& chunk) const {
  const int first = reads_pages() ? first_key(chunk.position, shape_.window) : chunk.position;
  return first - first % kPageTokens;
}

std::vector<Chunk> Attention::live_chunks() const {
  std::vector<Chunk> live = chunks_;
  for (Chunk& chunk : live) chunk.position -= skipped_tokens(chunk);
  return live;
}

size_t Attention::slot(size_t span, int position, int kv_head) const {
  return live_.slot(span, position - skipped_tokens(chunks_[span]), kv_head);
}

size_t Attention::selected_slot(size_t span, int row, int kv_head) const {
  const int ratio = setup_.selection.value_or(Selection{}).ratio;
  const size_t page = appended_.spans[span].pages[page_of_row(row, ratio)];
  return ((page * shape_.kv_heads + kv_head) * page_rows(ratio) + slot_of_row(row, ratio)) * size_;
}

SeenKey Attention::key_at(const Cache& cache, size_t slot) const {
  return {&cache.keys[slot], setup_.values_are_keys ? &cache.keys[slot] : &cache.values[slot]};
}

float Attention::draw() { return setup_.largest_error ? random_.between(-1, 1) : random_.normal(); }

void Attention::add_span(size_t span) {
  const Chunk& chunk = chunks_[span];
  std::vector<int32_t>& table = tables_.emplace_back(skipped_tokens(chunk) / kPageTokens, kNowhere);
  table.insert(table.end(), live_.spans[span].pages.begin(), live_.spans[span].pages.end());
  BatchSpan& placed = spans_.emplace_back(appended_.spans[span]);
  if (span == 0) placed.images = setup_.images;
  placed.bidirectional_images = !placed.images.empty();
  if (reads_pages()) (shape_.window > 0 ? placed.window_pages : placed.pages) = table;
  for (int position = skipped_tokens(chunk); position < chunk.end(); ++position)
    add_token(span, position);
}

// Queries are exact in f16, and keys and values in the cache's types.
void Attention::add_token(size_t span, int position) {
  const bool is_new = position >= chunks_[span].position;
  const size_t first = qkv_.size();
  if (is_new) {
    rows_.push_back({span, position});
    qkv_.resize(first + qkv_cols());
    std::generate_n(&qkv_[first], q_cols(), [&] { return f16_to_float(float_to_f16(draw())); });
  }
  for (int head = 0; reads_pages() && head < shape_.kv_heads; ++head) {
    const size_t at = slot(span, position, head);
    fill_slot(dense_, at, is_new ? &qkv_[first + size_ * head * group()] : nullptr);
    if (!is_new) continue;
    for (size_t i = 0; i < size_; ++i) {
      dense_.past_keys.erase(at + i);
      dense_.past_values.erase(at + i);
    }
    const size_t key = first + (shape_.heads + head) * size_;
    std::copy_n(&dense_.keys[at], size_, &qkv_[key]);
    if (!setup_.values_are_keys)
      std::copy_n(&dense_.values[at], size_, &qkv_[key + shape_.kv_heads * size_]);
  }
}

// A new key resembles one of its token's queries, so that it has weight even in a long context, and
// a mask that is off by one shows.
void Attention::fill_slot(Cache& cache, size_t slot, const float* query) {
  for (size_t i = 0; i < size_; ++i) {
    const float key = draw() + (query != nullptr ? 0.25F * query[i] : 0);
    cache.keys[slot + i] = setup_.largest_error ? std::clamp(key, -1.0F, 1.0F) : key;
    cache.values[slot + i] = draw();
  }
  if (setup_.largest_error && setup_.types.quantised()) {
    make_exact_in_f16({&cache.keys[slot], size_}, random_);
    make_exact_in_f16({&cache.values[slot], size_}, random_);
  }
  cache.past_keys.store(slot, {&cache.keys[slot], size_});
  cache.past_values.store(slot, {&cache.values[slot], size_});
}

void Attention::select(Row& row) {
  const auto [ratio, capacity, counts] = setup_.selection.value_or(Selection{});
  const int visible = (row.position + 1) / ratio;
  row.selected = random_.permutation(visible);
  if (capacity > 0) {
    counts_.push_back(std::min(visible, counts[counts_.size() % counts.size()]));
    row.selected.resize(counts_.back());
    lists_.insert(lists_.end(), row.selected.begin(), row.selected.end());
    lists_.resize(counts_.size() * capacity, kNowhere);
  }
  for (const int selected : row.selected)
    for (int head = 0; head < shape_.kv_heads; ++head)
      if (const size_t at = selected_slot(row.span, selected, head);
          std::isnan(compressed_.keys[at]))
        fill_slot(compressed_, at, nullptr);
}

std::string Attention::name() const {
  std::string name = fmt::format("{}/{} heads of {} in {}, window {}, sharpness {:.3}",
                                 shape_.heads, shape_.kv_heads, shape_.size, setup_.types.name(),
                                 shape_.window, setup_.sharpness);
  if (setup_.selection)
    name +=
        fmt::format(", ratio {}, lists of {}", setup_.selection->ratio, setup_.selection->capacity);
  name += fmt::format("{}{}{}{}, {} spans:", setup_.values_are_keys ? ", values are keys" : "",
                      setup_.sinks ? ", sinks" : "", setup_.inverse_rope ? ", turns" : "",
                      setup_.replayed ? ", replayed" : "", chunks_.size());
  for (const Chunk& chunk : std::span(chunks_).first(std::min<size_t>(chunks_.size(), 8)))
    name += fmt::format(" {}+{}", chunk.position, chunk.tokens);
  return name;
}

// All pairs of a row and a head or, of a large step, a sample that goes through all heads.
std::vector<Expected> Attention::solve() const {
  size_t work = 0;
  for (size_t row = 0; row < rows_.size(); ++row) work += query_of(row, 0).keys.size() * q_cols();
  size_t stride = 1 + work / (1 << 26);
  while (std::gcd(stride, shape_.heads) != 1) ++stride;
  const size_t last = checked_rows_ * shape_.heads - 1;
  std::vector<Expected> expected((last / stride + 1) * size_);
  parallel_for(static_cast<int>(last / stride + 1), [&](int sample) {
    const size_t pair = last - sample * stride;
    solve_attention(query_of(pair / shape_.heads, static_cast<int>(pair % shape_.heads)),
                    pair * size_, {&expected[sample * size_], size_});
  });
  if (const double limit = setup_.largest_error.value_or(0); limit > 0)
    for (Expected& e : expected)
      for (double& tolerance : e.tolerance) tolerance = std::min(tolerance, limit);
  return expected;
}

Query Attention::query_of(size_t row, int head) const {
  const auto& [span, position, selected] = rows_[row];
  Query query{.q = {&qkv_[row * qkv_cols() + head * size_], size_},
              .scale = setup_.sharpness / std::sqrt(static_cast<float>(size_)),
              .sink = setup_.sinks ? sinks_[head] : -HUGE_VAL,
              .cos_sin = setup_.inverse_rope ? &cos_sin_[row * kRopeColumns] : nullptr,
              .types = setup_.types};
  const int kv_head = head / group();
  const int first = shape_.window > 0 ? std::max(0, position - shape_.window + 1) : 0;
  int last = position;
  for (const ImageRange& image : spans_[span].images)
    if (image.position <= position && position < image.end()) last = image.end() - 1;
  for (int key = first; reads_pages() && key <= last; ++key)
    query.keys.push_back(key_at(dense_, slot(span, key, kv_head)));
  for (const int key : selected)
    query.keys.push_back(key_at(compressed_, selected_slot(span, key, kv_head)));
  return query;
}

void Attention::run(Target& target, const std::vector<Expected>& expected) const {
  Device& device = target.device();
  std::vector<float> projected = qkv_;
  if (is_quantised(setup_.types.keys))
    for (size_t first = 0; first < projected.size(); first += qkv_cols())
      hadamard(std::span(projected).subspan(first, (shape_.heads + shape_.kv_heads) * size_));
  const TestTensor qkv(target, projected, qkv_cols());
  const Array no_rotation(target, std::vector<float>(size_ / 2));
  const Array keys(target, dense_.past_keys.bytes());
  const Array values(target, dense_.past_values.bytes());
  const Array selected_keys(target, compressed_.past_keys.bytes());
  const Array selected_values(target, compressed_.past_values.bytes());
  const Array sinks(target, sinks_);
  const Array cos_sin(target, cos_sin_);
  const Array lists(target, lists_);
  const Array counts(target, std::vector<int32_t>(counts_.size()));
  const bool same = setup_.values_are_keys;
  const KvLayer cache{keys.data(), (same ? keys : values).data(), live_.pages, setup_.types.keys,
                      setup_.types.values};
  AttentionOptions options{.scale = setup_.sharpness / std::sqrt(static_cast<float>(size_)),
                           .sinks = sinks.data(),
                           .cos_sin = cos_sin.data()};
  if (setup_.selection)
    options.selected = {
        {selected_keys.data(), (same ? selected_keys : selected_values).data(), appended_.pages},
        setup_.selection->ratio,
        lists.data(),
        counts.data(),
        setup_.selection->capacity};
  const TestActivations queries(target, appended_.limits.rows, q_cols());
  const TestActivations out(target, appended_.limits.rows, q_cols());
  const auto batch = device.create_batch(shape_, appended_.limits);
  const auto attend = [&] { device.run(AttentionOp{queries, options, *batch, cache, out}); };

  static uint64_t replay_key = 0xa77e'0000;
  if (setup_.replayed) capture(target, *batch, ++replay_key, attend);
  if (!counts_.empty()) counts.write(counts_);
  const TileCounts tiles = batch->assign(spans_);
  const HeadTransform transform{.frequencies = no_rotation.data()};
  if (setup_.replayed) {
    device.run(RopeCacheOp{qkv, transform, *batch, cache, queries});
    device.replay(replay_key, attend);
  } else {
    device.run(RopeAttentionOp{qkv, transform, options, *batch, cache, queries, out});
  }

  const std::vector<float> got = out.read();
  target.expect_close("outputs", std::span(got).first(checked_rows_ * q_cols()), q_cols(), expected,
                      target.promise().activation_precision);
  const Trace trace =
      target.expect_kernels("attention", {promised(target.promise(), target.phase())});
  if (setup_.selection || setup_.replayed) return;
  target.expect(trace.key_tiles_loaded == tiles.visited * shape_.kv_heads,
                fmt::format("loaded {} key tiles, but planned {} for each KV head",
                            trace.key_tiles_loaded, tiles.visited));
  if (setup_.images.empty()) check_plan(target, tiles);
}

// Captures `ops` in a graph while every sequence is at its first token, on the unused page 0.
void Attention::capture(Target& target, Batch& batch, uint64_t key,
                        const std::function<void()>& ops) const {
  const std::vector<int32_t> table = {0};
  batch.assign(std::vector(spans_.size(), BatchSpan{0, 1, table, table}));
  for (int run = 0; run < 2; ++run) target.device().replay(key, ops);
}

std::string Attention::promised(const Promise& promise, Phase phase) const {
  if (setup_.selection) return selected_kernel(promise, shape_, setup_, phase);
  const std::string kernel = promise.attention(phase, shape_);
  // wgmma converts a cache only if both arrays are quantised, and not at a size of 512.
  const auto [keys, values] = setup_.types;
  const bool too_quantised = (keys != TensorType::F16 || values != TensorType::F16) &&
                             (!is_quantised(keys) || !is_quantised(values) || shape_.size == 512);
  return kernel == "attention/wgmma" && too_quantised ? "attention/mma" : kernel;
}

// Bounds the plan without knowing the kernel's tile of queries. A span that starts a page later
// gives each of its tiles one more page, which counts them. n tiles of equal size, but for the
// last, have from tokens / n to tokens / (n - 1) tokens each, which bounds the pages that each
// sees.
void Attention::check_plan(Target& target, TileCounts counts) const {
  const auto probe = target.device().create_batch(
      {shape_.heads, shape_.kv_heads, shape_.size},
      {appended_.limits.rows, 1, appended_.limits.context + kPageTokens,
       appended_.limits.decode_rows});
  const auto visited_alone = [&](int position, int tokens) {
    const std::vector<int32_t> pages(pages_for(position + tokens));
    return probe->assign(std::array{BatchSpan{position, tokens, pages}}).visited;
  };
  const auto behind = [&](int position) {
    return first_key(position, shape_.window) / kPageTokens;
  };
  int64_t all_tiles = 0;
  int64_t all_pages = 0;
  int64_t least = 0;
  int64_t most = 0;
  for (const auto& [position, tokens] : chunks_) {
    const int tiles = static_cast<int>(visited_alone(position + kPageTokens, tokens) -
                                       visited_alone(position, tokens));
    for (int tile = 1; tile <= tiles; ++tile) {
      const int end = tile == tiles ? tokens : (tile * tokens + tiles - 2) / (tiles - 1);
      most += pages_for(position + end) - behind(position + (tile - 1) * tokens / tiles);
    }
    all_tiles += tiles;
    all_pages += pages_for(position + tokens);
    least += pages_for(position + tokens) - behind(position);
  }
  target.device().synchronize();
  target.expect(least <= counts.visited && counts.visited <= most &&
                    counts.visited + counts.skipped == all_tiles * all_pages,
                fmt::format("{} tiles visited and {} skipped, but {} query tiles on {} pages see "
                            "from {} to {}",
                            counts.visited, counts.skipped, all_tiles, all_pages, least, most));
}

}  // namespace tessera::test
