#include "kernels/cpu/batch.h"

#include <functional>
#include <stdexcept>
#include <utility>

namespace tessera::cpu {
namespace {

int pages_of(const BatchSpan& span) {
  return QueryTile{0, span.position, span.tokens}.visible_pages();
}

}  // namespace

void CpuBatch::check(std::span<const BatchSpan> spans) const {
  int rows = 0;
  for (const BatchSpan& span : spans) {
    rows += span.tokens;
    if (span.position + span.tokens > limits_.context)
      throw std::runtime_error("a span ends past its batch's context");
    if (std::cmp_less(span.pages.size(), pages_of(span)))
      throw std::runtime_error("a span has too few pages");
  }
  if (rows > limits_.rows || std::cmp_greater(spans.size(), limits_.spans))
    throw std::runtime_error("a step is larger than its batch");
}

TileCounts CpuBatch::assign(std::span<const BatchSpan> spans) {
  check(spans);
  pages_.clear();
  tiles_.clear();
  rows_.clear();
  for (const BatchSpan& span : spans)
    pages_.insert(pages_.end(), span.pages.begin(), span.pages.begin() + pages_of(span));

  const int tile_tokens = std::max(1, kTileQueries / group());
  const int32_t* pages = pages_.data();
  for (const BatchSpan& span : spans) {
    for (int token = 0; token < span.tokens; ++token) {
      const int row = static_cast<int>(rows_.size());
      rows_.push_back({row, span.position + token, 1, pages});
      if (token % tile_tokens == 0)
        tiles_.push_back(
            {row, span.position + token, std::min(tile_tokens, span.tokens - token), pages});
    }
    pages += pages_of(span);
  }
  std::ranges::sort(tiles_, std::greater(),
                    [](const QueryTile& tile) { return int64_t{tile.keys()} * tile.tokens; });

  int64_t visited = 0;
  for (const QueryTile& tile : tiles_) visited += tile.visible_pages();
  return {visited, static_cast<int64_t>(tiles_.size() * pages_.size()) - visited};
}

}  // namespace tessera::cpu
