#include "kernels/attention/cpu/batch.h"

#include <functional>

#include "kernels/attention/spans.h"

namespace tessera::cpu {
namespace {

std::span<const int32_t> extend(std::vector<int32_t>& table, int first,
                                std::span<const int32_t> pages) {
  table.resize(std::max(table.size(), first + pages.size()));
  std::ranges::copy(pages, table.begin() + first);
  return table;
}

// Copies one array of every span to `kept`, and points the spans at the copies.
template <class T>
void keep_arrays(std::span<PlacedSpan> spans, std::span<const T> BatchSpan::* array,
                 std::vector<T>& kept) {
  kept.clear();
  for (const PlacedSpan& span : spans)
    kept.insert(kept.end(), (span.*array).begin(), (span.*array).end());
  std::span<const T> rest = kept;
  for (PlacedSpan& span : spans) {
    span.*array = rest.first((span.*array).size());
    rest = rest.subspan((span.*array).size());
  }
}

}  // namespace

void CpuBatch::keep(std::span<const BatchSpan> spans) {
  spans_.clear();
  int row = 0;
  for (BatchSpan span : spans) {
    const int slot = span.slot.value_or(spans_.size());
    BlockTables& tables = tables_[slot];
    span.pages = extend(tables.pages, span.first_page, span.pages);
    span.window_pages = extend(tables.window_pages, span.first_page, span.window_pages);
    if (span.device_position != nullptr) span.position = *span.device_position + span.device_offset;
    spans_.push_back({span, row, slot, span.accepted != nullptr ? *span.accepted : 0});
    row += span.tokens;
  }
  keep_arrays(spans_, &BatchSpan::checkpoints, checkpoints_);
  keep_arrays(spans_, &BatchSpan::images, images_);
}

TileCounts CpuBatch::assign(std::span<const BatchSpan> spans) {
  check_spans(spans, shape_, limits_, phase_);
  keep(spans);
  tiles_.clear();
  rows_.clear();
  const int tile_tokens = phase_ == Phase::kDecode ? 1 : std::max(1, kTileQueries / group());
  int64_t all_pages = 0;
  for (const PlacedSpan& span : spans_) {
    for (int token = 0; token < span.tokens; ++token)
      rows_.push_back({span.row + token, span.position + token, 1, shape_.window, &span});
    for_each_run(span, [&](int first, int end, bool bidirectional) {
      for (int position = first; position < end; position += tile_tokens) {
        const int token = position - span.position;
        tiles_.push_back({span.row + token, span.position + span.last_key.value_or(token),
                          std::min(tile_tokens, end - position), shape_.window, &span,
                          bidirectional ? end : 0});
      }
    });
    all_pages += pages_for(span.position + span.tokens);
  }
  std::ranges::sort(tiles_, std::greater(), [](const QueryTile& tile) {
    return int64_t{tile.end() - tile.begin()} * tile.tokens;
  });

  int64_t visited = 0;
  for (const QueryTile& tile : tiles_) visited += tile.visible_pages();
  return {visited, std::ssize(tiles_) * all_pages - visited};
}

}  // namespace tessera::cpu
