#include "kernels/gpu/batch.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

namespace tessera::gpu {
namespace {

// A span with more queries than this is better off in a wide tile.
constexpr int kMostNarrowQueries = 2 * kNarrowQueries;

int key_tiles(const QueryTile& tile) { return tile.end - tile.begin; }

}  // namespace

GpuBatch::GpuBatch(Device& device, int multiprocessors, HeadShape shape, BatchLimits limits)
    : device_(device),
      blocks_wanted_(std::max(2 * multiprocessors / shape.kv_heads, 1)),
      view_{.shape = shape} {
  if (!has_head_size(shape.size))
    throw std::runtime_error(
        fmt::format("attention on a GPU needs a head size of 64, 128 or 256, not {}", shape.size));
  const int narrow = limits.spans * (kMostNarrowQueries / kNarrowQueries);
  const int wide = limits.spans + limits.rows * view_.group() / kWideQueries;
  const size_t splits = split_count(narrow);
  plan_capacity_ = sizeof(QueryTile) * (wide + narrow + splits) + sizeof(RowPlace) * limits.rows +
                   sizeof(int32_t) * limits.spans * ceil_div(limits.context, kPageTokens);
  plan_ = device.allocate(plan_capacity_);
  partial_ = device.allocate(sizeof(float) * splits * shape.kv_heads * kNarrowQueries *
                             partial_floats(shape.size));
  view_.partial = static_cast<float*>(partial_.get());
}

TileCounts GpuBatch::assign(std::span<const BatchSpan> spans) {
  rows_.clear();
  pages_.clear();
  wide_.clear();
  narrow_.clear();
  for (const BatchSpan& span : spans) add_span(span);
  std::ranges::stable_sort(wide_, std::greater{}, key_tiles);

  TileCounts counts;
  for (const auto* tiles : {&wide_, &narrow_})
    for (const QueryTile& tile : *tiles) counts.visited += key_tiles(tile);
  counts.skipped =
      static_cast<int64_t>((wide_.size() + narrow_.size()) * pages_.size()) - counts.visited;

  split_narrow_tiles();
  upload();
  return counts;
}

int GpuBatch::split_count(int narrow_tiles) const {
  return narrow_tiles == 0 ? 0 : blocks_wanted_ + 3 * (narrow_tiles - 1);
}

void GpuBatch::add_span(const BatchSpan& span) {
  const int length = span.position + span.tokens;
  const int queries = span.tokens * view_.group();
  const bool narrow = queries <= kMostNarrowQueries;
  const int tile_queries = narrow ? kNarrowQueries : kWideQueries;
  for (int first = 0; first < queries; first += tile_queries) {
    const int count = std::min(tile_queries, queries - first);
    const int last_position = span.position + (first + count - 1) / view_.group();
    (narrow ? narrow_ : wide_)
        .push_back({.span_row = static_cast<int32_t>(rows_.size()),
                    .span_position = span.position,
                    .length = length,
                    .first_query = first,
                    .queries = count,
                    .page_table = static_cast<int32_t>(pages_.size()),
                    .begin = 0,
                    .end = last_position / kPageTokens + 1});
  }
  for (int position = span.position; position < length; ++position)
    rows_.push_back({position, span.pages[position / kPageTokens]});
  pages_.insert(pages_.end(), span.pages.begin(),
                span.pages.begin() + ceil_div(length, kPageTokens));
}

// Cuts the narrow tiles' keys into runs of about one length.
void GpuBatch::split_narrow_tiles() {
  splits_.clear();
  if (narrow_.empty()) return;
  const int tiles = static_cast<int>(narrow_.size());
  int total = 0;
  for (const QueryTile& tile : narrow_) total += key_tiles(tile);
  // Rounding up adds less than one run for each tile.
  const int longest = ceil_div(total, split_count(tiles) - tiles + 1);
  for (QueryTile& tile : narrow_) {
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

// One copy carries it all. The page tables go last: of one-token spans, only they vary in size.
void GpuBatch::upload() {
  packed_.clear();
  const auto pack = [&]<class T>(const std::vector<T>& items) {
    const auto* target =
        reinterpret_cast<const T*>(static_cast<uint8_t*>(plan_.get()) + packed_.size());
    const auto* bytes = reinterpret_cast<const uint8_t*>(items.data());
    packed_.insert(packed_.end(), bytes, bytes + items.size() * sizeof(T));
    return target;
  };
  view_.wide = pack(wide_);
  view_.narrow = pack(narrow_);
  view_.splits = pack(splits_);
  view_.rows = pack(rows_);
  view_.pages = pack(pages_);
  view_.wide_count = static_cast<int>(wide_.size());
  view_.narrow_count = static_cast<int>(narrow_.size());
  view_.split_count = static_cast<int>(splits_.size());
  view_.narrow_queries = 0;
  for (const QueryTile& tile : narrow_)
    view_.narrow_queries = std::max(view_.narrow_queries, tile.queries);
  if (packed_.size() > plan_capacity_) throw std::logic_error("a batch exceeds its limits");
  device_.upload(plan_.get(), packed_.data(), packed_.size());
}

}  // namespace tessera::gpu
