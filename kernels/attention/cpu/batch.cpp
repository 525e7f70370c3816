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

}  // namespace

void CpuBatch::keep(std::span<const BatchSpan> spans) {
  checkpoints_.clear();
  for (const BatchSpan& span : spans)
    checkpoints_.insert(checkpoints_.end(), span.checkpoints.begin(), span.checkpoints.end());
  std::span<const StateCheckpoint> checkpoints = checkpoints_;
  spans_.clear();
  int row = 0;
  for (BatchSpan span : spans) {
    const int slot = span.slot.value_or(spans_.size());
    BlockTables& tables = tables_[slot];
    span.pages = extend(tables.pages, span.first_page, span.pages);
    span.window_pages = extend(tables.window_pages, span.first_page, span.window_pages);
    span.checkpoints = checkpoints.first(span.checkpoints.size());
    checkpoints = checkpoints.subspan(span.checkpoints.size());
    if (span.device_position != nullptr) span.position = *span.device_position + span.device_offset;
    spans_.push_back({span, row, slot, span.accepted != nullptr ? *span.accepted : 0});
    row += span.tokens;
  }
}

TileCounts CpuBatch::assign(std::span<const BatchSpan> spans) {
  check_spans(spans, shape_, limits_, phase_);
  keep(spans);
  tiles_.clear();
  rows_.clear();
  const int tile_tokens = phase_ == Phase::kDecode ? 1 : std::max(1, kTileQueries / group());
  int64_t all_pages = 0;
  for (const PlacedSpan& span : spans_) {
    for (int token = 0; token < span.tokens; ++token) {
      rows_.push_back({span.row + token, span.position + token, 1, shape_.window, &span});
      if (token % tile_tokens == 0)
        tiles_.push_back({span.row + token, span.position + span.last_key.value_or(token),
                          std::min(tile_tokens, span.tokens - token), shape_.window, &span});
    }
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
