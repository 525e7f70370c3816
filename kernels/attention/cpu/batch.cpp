#include "kernels/attention/cpu/batch.h"

#include <functional>
#include <stdexcept>
#include <utility>

namespace tessera::cpu {
namespace {

int pages_of(const BatchSpan& span) { return QueryTile{0, span.position, span.tokens}.end_page(); }

// `store` must have the capacity reserved, so that earlier views of it stay valid.
template <class T>
std::span<const T> copy_into(std::vector<T>& store, std::span<const T> items) {
  store.insert(store.end(), items.begin(), items.end());
  return std::span(store).last(items.size());
}

}  // namespace

void CpuBatch::check(std::span<const BatchSpan> spans) const {
  int rows = 0;
  for (const BatchSpan& span : spans) {
    rows += span.tokens;
    if (span.position + span.tokens > limits_.context)
      throw std::runtime_error("a span ends past its batch's context");
    if (std::cmp_less((shape_.window > 0 ? span.window_pages : span.pages).size(), pages_of(span)))
      throw std::runtime_error("a span has too few pages");
  }
  if (rows > limits_.rows || std::cmp_greater(spans.size(), limits_.spans))
    throw std::runtime_error("a step is larger than its batch");
}

void CpuBatch::keep(std::span<const BatchSpan> spans) {
  size_t pages = 0;
  size_t checkpoints = 0;
  for (const BatchSpan& span : spans) {
    pages += span.pages.size() + span.window_pages.size();
    checkpoints += span.checkpoints.size();
  }
  pages_.clear();
  pages_.reserve(pages);
  checkpoints_.clear();
  checkpoints_.reserve(checkpoints);
  spans_.clear();
  int row = 0;
  for (BatchSpan span : spans) {
    span.pages = copy_into(pages_, span.pages);
    span.window_pages = copy_into(pages_, span.window_pages);
    span.checkpoints = copy_into(checkpoints_, span.checkpoints);
    spans_.push_back({span, row});
    row += span.tokens;
  }
}

TileCounts CpuBatch::assign(std::span<const BatchSpan> spans) {
  check(spans);
  keep(spans);
  tiles_.clear();
  rows_.clear();
  const int tile_tokens = std::max(1, kTileQueries / group());
  int64_t all_pages = 0;
  for (const PlacedSpan& span : spans_) {
    for (int token = 0; token < span.tokens; ++token) {
      rows_.push_back({span.row + token, span.position + token, 1, shape_.window, &span});
      if (token % tile_tokens == 0)
        tiles_.emplace_back(rows_.back()).tokens = std::min(tile_tokens, span.tokens - token);
    }
    all_pages += pages_of(span);
  }
  std::ranges::sort(tiles_, std::greater(), [](const QueryTile& tile) {
    return int64_t{tile.end() - tile.begin()} * tile.tokens;
  });

  int64_t visited = 0;
  for (const QueryTile& tile : tiles_) visited += tile.visible_pages();
  return {visited, std::ssize(tiles_) * all_pages - visited};
}

}  // namespace tessera::cpu
