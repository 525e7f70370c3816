// A step's spans, and its plan for attention: which pages each tile of queries can see.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "kernels/attention/cpu/cache_block.h"
#include "kernels/attention/images.h"
#include "kernels/device/types.h"

namespace tessera::cpu {

// A tile has up to this many pairs of a token and a query head, or else one token.
inline constexpr int kTileQueries = 64;

// A span at its true position, with whole block tables. Its arrays belong to the batch.
struct PlacedSpan : BatchSpan {
  int row = 0;              // The row of its first token.
  int log_slot = 0;         // BatchSpan::slot, or its default.
  int accepted_drafts = 0;  // What BatchSpan::accepted held.
};

// Consecutive tokens of one sequence.
struct QueryTile {
  int row = 0;
  int position = 0;
  int tokens = 0;
  int window = 0;
  const PlacedSpan* span = nullptr;
  int sees_to = 0;  // In a bidirectional run: its end.

  RopeIndex rope() const {
    return rope_index(position, span->images.data(), span->images.data() + span->images.size(),
                      span->rope_offset);
  }

  // The tile's tokens see the keys in [begin(), end()), on the pages in [first_page(), end_page()).
  int begin() const { return first_key(position, window); }
  int end() const { return std::max(position + tokens, sees_to); }
  int first_page() const { return begin() / kPageTokens; }
  int end_page() const { return pages_for(end()); }
  int visible_pages() const { return end_page() - first_page(); }
  int first_slot(int page) const { return std::max(0, begin() - page * kPageTokens); }
  int end_slot(int page) const { return std::min(kPageTokens, end() - page * kPageTokens); }
};

class CpuBatch final : public Batch {
 public:
  // `phase` is the device's, which changes from pass to pass.
  CpuBatch(HeadShape shape, BatchLimits limits, const Phase& phase)
      : phase_(phase), shape_(shape), limits_(limits), tables_(limits.spans) {}

  TileCounts assign(std::span<const BatchSpan> spans) override;

  const HeadShape& shape() const { return shape_; }
  int group() const { return shape_.heads / shape_.kv_heads; }
  std::span<const PlacedSpan> spans() const { return spans_; }
  std::span<const QueryTile> tiles() const { return tiles_; }  // The costliest first.
  std::span<const QueryTile> rows() const { return rows_; }    // A tile for each token.

  // One KV head's share of a tile's page.
  CachePage find(const KvLayer& cache, const QueryTile& tile, int page, int kv_head) const {
    const auto& pages = shape_.window > 0 ? tile.span->window_pages : tile.span->pages;
    const size_t block = static_cast<size_t>(pages[page]) * shape_.kv_heads + kv_head;
    return {{cache.keys, cache.key_type, shape_.size, block},
            {cache.values, cache.value_type, shape_.size, block}};
  }

 private:
  struct BlockTables {
    std::vector<int32_t> pages, window_pages;
  };

  void keep(std::span<const BatchSpan> spans);

  const Phase& phase_;
  HeadShape shape_;
  BatchLimits limits_;
  std::vector<BlockTables> tables_;  // For each slot.
  std::vector<StateCheckpoint> checkpoints_;
  std::vector<ImageRange> images_;
  std::vector<PlacedSpan> spans_;
  std::vector<QueryTile> tiles_, rows_;
};

}  // namespace tessera::cpu
