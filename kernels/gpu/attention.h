// Paged attention on a GPU: the plan of a step, as the kernels of every vendor read it.
//
// The G query heads of a KV head share its keys, so they are packed together: *query* i of a span
// is head i % G of its token i / G.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/gpu/operand.h"
#include "kernels/gpu/queue.h"
#include "kernels/host_device.h"
#include "kernels/ops.h"

namespace tessera::gpu {

inline constexpr int kWideQueries = 128;   // In a tile of a prompt chunk.
inline constexpr int kNarrowQueries = 16;  // In a tile of a span with too few for that.

// Where a token's key and value go.
struct RowPlace {
  int32_t position;
  int32_t page;
};

// Some consecutive queries of a span, and the pages that they attend to, for each KV head.
struct alignas(16) QueryTile {
  int32_t span_row;       // The row of the span's first token,
  int32_t span_position;  // and its position.
  int32_t length;         // Keys from here on are not written.
  int32_t first_query;
  int32_t queries;
  int32_t page_table;  // Where the span's pages start in BatchView::pages.
  int32_t begin, end;  // Key tiles. In BatchView::narrow: its range of BatchView::splits.
};

struct BatchView {
  HeadShape shape;
  const RowPlace* rows = nullptr;
  const int32_t* pages = nullptr;

  // Each with all the keys it can see; the longest come first.
  const QueryTile* wide = nullptr;
  int wide_count = 0;

  // Too few to fill the card, so their keys are split up and the partial results merged.
  const QueryTile* narrow = nullptr;
  int narrow_count = 0;
  int narrow_queries = 0;  // The most in one tile.
  // Padded with empty tiles to a count that depends on narrow_count alone, for graphs' sake.
  const QueryTile* splits = nullptr;
  int split_count = 0;
  float* partial = nullptr;  // [split, kv_head, kNarrowQueries, partial_floats]

  constexpr int group() const { return shape.heads / shape.kv_heads; }
};

// A partial result: the unnormalised output, the largest score (base 2) and the sum of weights.
constexpr int partial_floats(int head_size) { return head_size + 4; }

struct Attention {
  BatchView batch;
  HalfRows queries;
  KvLayer cache;
  HalfRows out;
  float log2_scale = 0;  // The scale of the scores, times log2(e).
  unsigned long long* key_tiles_loaded = nullptr;

  constexpr int token(const QueryTile& tile, int query) const {
    return (tile.first_query + query) / batch.group();
  }
  constexpr int position(const QueryTile& tile, int query) const {
    return tile.span_position + token(tile, query);
  }

  // Where one query's head starts, in `queries` or `out`.
  constexpr uint16_t* head(const HalfRows& rows, const QueryTile& tile, int kv_head,
                           int query) const {
    const int head = kv_head * batch.group() + (tile.first_query + query) % batch.group();
    return rows.row(tile.span_row + token(tile, query)) + head * batch.shape.size;
  }

  // Outputs are averages of f16 values, so they need no scaling.
  constexpr void set_unit(const QueryTile& tile, int kv_head, int query) const {
    if (kv_head == 0 && (tile.first_query + query) % batch.group() == 0)
      out.units[tile.span_row + token(tile, query)] = 1;
  }

  constexpr float* partial(int split, int kv_head, int query) const {
    const size_t index =
        (static_cast<size_t>(split) * batch.shape.kv_heads + kv_head) * kNarrowQueries + query;
    return batch.partial + index * partial_floats(batch.shape.size);
  }
};

// One KV head's keys or values in one page; see KvLayer.
struct CacheBlock {
  uint8_t* data;
  bool quantised;
  int size;

  constexpr CacheBlock(const KvLayer& cache, bool values, HeadShape shape, int page, int kv_head)
      : data(static_cast<uint8_t*>(values ? cache.values : cache.keys)),
        quantised((values ? cache.value_type : cache.key_type) == TensorType::Q8_0),
        size(shape.size) {
    data += (static_cast<size_t>(page) * shape.kv_heads + kv_head) * bytes();
  }

  constexpr int bytes() const {
    return cache_block_bytes(quantised ? TensorType::Q8_0 : TensorType::F16, size);
  }

  // By index = slot * size + column.
  TESSERA_HOST_DEVICE uint16_t* halves(int index) const {
    return reinterpret_cast<uint16_t*>(data) + index;
  }
  TESSERA_HOST_DEVICE int8_t* codes(int index) const {
    return reinterpret_cast<int8_t*>(data) + index;
  }
  TESSERA_HOST_DEVICE uint16_t* scale(unsigned index) const {
    return reinterpret_cast<uint16_t*>(data + kPageTokens * size) + index / 32;
  }
};

constexpr bool is_quantised(const KvLayer& cache) {
  return cache.key_type != TensorType::F16 || cache.value_type != TensorType::F16;
}

// Stands in for the largest score while there is none. Unlike -infinity, it can be subtracted.
inline constexpr float kNoScore = -1e30F;

constexpr bool has_head_size(int size) { return size == 64 || size == 128 || size == 256; }

template <class Visit>
void with_head_size(int size, Visit visit) {
  if (size == 64) return visit(std::integral_constant<int, 64>{});
  if (size == 128) return visit(std::integral_constant<int, 128>{});
  return visit(std::integral_constant<int, 256>{});
}

// Portable versions, for the batch's wide tiles and for its splits.
void attend_wide_scalar(Queue& queue, const Attention& attention);
void attend_splits_scalar(Queue& queue, const Attention& attention);

// Turns the splits' partial results into the narrow tiles' outputs.
void merge_splits(Queue& queue, const Attention& attention);

}  // namespace tessera::gpu
