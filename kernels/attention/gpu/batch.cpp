#include "kernels/attention/gpu/batch.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "kernels/attention/gpu/attention.h"

namespace tessera::gpu {
namespace {

// A span with more queries than this is faster in a prefill tile.
constexpr int kMaxSplitKvQueries = 2 * kSplitKvQueries;

int key_tiles(const QueryTile& tile) { return tile.end - tile.begin; }

}  // namespace

GpuBatch::GpuBatch(Device& device, int multiprocessors, HeadShape shape, BatchLimits limits)
    : device_(device),
      context_(limits.context),
      splits_keys_(multiprocessors > 0),
      blocks_wanted_(std::max(2 * multiprocessors / shape.kv_heads, 1)),
      view_{.shape = shape} {
  if (!has_head_size(shape.size))
    throw std::runtime_error(fmt::format(
        "attention on a GPU needs a head size of 64, 128, 256 or 512, not {}", shape.size));
  const int split_kv =
      limits.spans * ceil_div(std::max(kMaxSplitKvQueries, view_.group()), kSplitKvQueries);
  const int prefill = limits.spans + limits.rows * view_.group() / kPrefillQueries;
  const size_t splits = splits_keys_ ? split_count(split_kv) : 0;
  const size_t tables = shape.window > 0 ? 2 : 1;
  plan_capacity_ = sizeof(QueryTile) * (prefill + split_kv + splits) +
                   sizeof(RowPlace) * limits.rows + sizeof(SpanPlace) * limits.spans +
                   sizeof(StateCheckpoint) * (limits.spans + limits.rows / kCheckpointTokens) +
                   sizeof(int32_t) * tables * limits.spans * ceil_div(limits.context, kPageTokens);
  plan_ = device.allocate(plan_capacity_);
  partial_ = device.allocate(sizeof(float) * splits * shape.kv_heads * kSplitKvQueries *
                             partial_floats(shape.size));
  view_.partial_capacity = static_cast<int>(splits);
  view_.partial = static_cast<float*>(partial_.get());
}

TileCounts GpuBatch::assign(std::span<const BatchSpan> spans) {
  rows_.clear();
  spans_.clear();
  checkpoints_.clear();
  view_.longest_span = view_.longest_sequence = 0;
  pages_.clear();
  prefill_.clear();
  split_kv_.clear();
  for (const BatchSpan& span : spans) add_span(span);
  if (view_.longest_span == 1) view_.longest_sequence = context_;
  std::ranges::stable_sort(prefill_, std::greater{}, key_tiles);

  TileCounts counts;
  for (const auto* tiles : {&prefill_, &split_kv_})
    for (const QueryTile& tile : *tiles) counts.visited += key_tiles(tile);
  int64_t held = 0;
  for (const BatchSpan& span : spans) held += ceil_div(span.position + span.tokens, kPageTokens);
  counts.skipped = std::ssize(prefill_) * held + std::ssize(split_kv_) * held - counts.visited;

  split_keys();
  upload();
  return counts;
}

int GpuBatch::split_count(int split_kv_tiles) const {
  return split_kv_tiles == 0 ? 0 : blocks_wanted_ + 3 * (split_kv_tiles - 1);
}

// Appends a block table's pages from `first` on. Returns the offset in `pages_` that page 0 would
// have.
int GpuBatch::add_table(std::span<const int32_t> pages, int first, int length) {
  const int table = static_cast<int>(pages_.size()) - first;
  if (!pages.empty())
    pages_.insert(pages_.end(), pages.begin() + first,
                  pages.begin() + ceil_div(length, kPageTokens));
  return table;
}

void GpuBatch::add_span(const BatchSpan& span) {
  const int window = view_.shape.window;
  const auto first_page = [window](int position) {
    return first_key(position, window) / kPageTokens;
  };
  const int length = span.position + span.tokens;
  const auto first_checkpoint = static_cast<int32_t>(checkpoints_.size());
  checkpoints_.insert(checkpoints_.end(), span.checkpoints.begin(), span.checkpoints.end());
  const SpanPlace place{
      .row = static_cast<int32_t>(rows_.size()),
      .position = span.position,
      .tokens = span.tokens,
      .page_table = add_table(span.pages, 0, length),
      .window_table =
          window > 0 ? add_table(span.window_pages, first_page(span.position), length) : 0,
      .state = span.state,
      .first_checkpoint = first_checkpoint,
      .end_checkpoint = static_cast<int32_t>(checkpoints_.size())};
  const int table = window > 0 ? place.window_table : place.page_table;

  const int queries = span.tokens * view_.group();
  const bool split_kv = splits_keys_ && (queries <= kMaxSplitKvQueries || span.tokens == 1);
  const int tile_queries = split_kv ? kSplitKvQueries : kPrefillQueries;
  const auto position_of = [&](int query) { return span.position + query / view_.group(); };
  for (int first = 0; first < queries; first += tile_queries) {
    const int count = std::min(tile_queries, queries - first);
    (split_kv ? split_kv_ : prefill_)
        .push_back({.span_row = place.row,
                    .span_position = span.position,
                    .length = length,
                    .first_query = first,
                    .queries = count,
                    .page_table = table,
                    .begin = first_page(position_of(first)),
                    .end = position_of(first + count - 1) / kPageTokens + 1});
  }
  for (int position = span.position; position < length; ++position)
    rows_.push_back(
        {position, pages_[table + position / kPageTokens], static_cast<int32_t>(spans_.size())});
  spans_.push_back(place);
  view_.longest_span = std::max(view_.longest_span, span.tokens);
  view_.longest_sequence = std::max(view_.longest_sequence, length);
}

// Cuts the split-KV tiles' keys into splits of about equal length.
void GpuBatch::split_keys() {
  splits_.clear();
  if (split_kv_.empty()) return;
  const int tiles = static_cast<int>(split_kv_.size());
  int total = 0;
  for (const QueryTile& tile : split_kv_) total += key_tiles(tile);
  // Rounding up adds less than one run for each tile.
  const int longest = ceil_div(total, split_count(tiles) - tiles + 1);
  for (QueryTile& tile : split_kv_) {
    const int first_split = static_cast<int>(splits_.size());
    const int runs = ceil_div(key_tiles(tile), longest);
    for (int run = 0; run < runs; ++run) {
      QueryTile& split = splits_.emplace_back(tile);
      split.begin = tile.begin + key_tiles(tile) * run / runs;
      split.end = tile.begin + key_tiles(tile) * (run + 1) / runs;
    }
    tile.begin = first_split;
    tile.end = first_split + runs;
  }
  splits_.resize(split_count(tiles), QueryTile{});
}

// Uploads the plan in one copy. The block tables go last: with one-token spans, only they vary in
// size.
void GpuBatch::upload() {
  packed_.clear();
  const auto pack = [&]<class T>(const std::vector<T>& items) {
    const auto* target =
        reinterpret_cast<const T*>(static_cast<uint8_t*>(plan_.get()) + packed_.size());
    const auto* bytes = reinterpret_cast<const uint8_t*>(items.data());
    packed_.insert(packed_.end(), bytes, bytes + items.size() * sizeof(T));
    return target;
  };
  view_.prefill = pack(prefill_);
  view_.split_kv = pack(split_kv_);
  view_.splits = pack(splits_);
  view_.rows = pack(rows_);
  view_.spans = pack(spans_);
  view_.checkpoints = pack(checkpoints_);
  view_.pages = pack(pages_);
  view_.span_count = static_cast<int>(spans_.size());
  view_.prefill_count = static_cast<int>(prefill_.size());
  view_.split_kv_count = static_cast<int>(split_kv_.size());
  view_.split_count = static_cast<int>(splits_.size());
  view_.split_kv_queries = 0;
  for (const QueryTile& tile : split_kv_)
    view_.split_kv_queries = std::max(view_.split_kv_queries, tile.queries);
  if (packed_.size() > plan_capacity_) throw std::logic_error("a batch exceeds its limits");
  device_.upload(plan_.get(), packed_.data(), packed_.size());
}

}  // namespace tessera::gpu
