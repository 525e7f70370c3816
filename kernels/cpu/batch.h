// A step's plan for attention: which pages each tile of queries can see.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "kernels/cpu/cache_block.h"
#include "kernels/ops.h"

namespace tessera::cpu {

// A tile has up to this many pairs of a token and a query head, or else one token.
inline constexpr int kTileQueries = 64;

// Consecutive tokens of one sequence.
struct QueryTile {
  int row = 0;
  int position = 0;
  int tokens = 0;
  const int32_t* pages = nullptr;  // The sequence's, from its start.

  int keys() const { return position + tokens; }  // That its last token sees.
  int visible_pages() const { return (keys() + kPageTokens - 1) / kPageTokens; }
  int keys_in(int page) const { return std::min(kPageTokens, keys() - page * kPageTokens); }
};

class CpuBatch final : public Batch {
 public:
  CpuBatch(HeadShape shape, BatchLimits limits) : shape_(shape), limits_(limits) {}

  TileCounts assign(std::span<const BatchSpan> spans) override;

  const HeadShape& shape() const { return shape_; }
  int group() const { return shape_.heads / shape_.kv_heads; }
  std::span<const QueryTile> tiles() const { return tiles_; }  // The costliest first.
  std::span<const QueryTile> rows() const { return rows_; }    // A tile for each token.

  // One KV head's share of a tile's page.
  CachePage find(const KvLayer& cache, const QueryTile& tile, int page, int kv_head) const {
    const size_t block = static_cast<size_t>(tile.pages[page]) * shape_.kv_heads + kv_head;
    return {{cache.keys, cache.key_type, shape_.size, block},
            {cache.values, cache.value_type, shape_.size, block}};
  }

 private:
  void check(std::span<const BatchSpan> spans) const;

  HeadShape shape_;
  BatchLimits limits_;
  std::vector<int32_t> pages_;
  std::vector<QueryTile> tiles_, rows_;
};

}  // namespace tessera::cpu
