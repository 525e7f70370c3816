// The plan of a step, as the kernels of every vendor read it.
//
// The G query heads of a KV head share its keys, so they are packed together: *query* i of a span
// is head i % G of its token i / G.
#pragma once

#include <cstdint>

#include "kernels/attention/images.h"
#include "kernels/device/types.h"

namespace tessera::gpu {

inline constexpr int kPrefillQueries = 128;  // In a prefill tile.
inline constexpr int kSplitKvQueries = 16;   // In a split-KV tile, for decode.
inline constexpr int kMaxKvSplits = 144;     // Of one tile.

// Where a token's key and value go.
struct alignas(16) RowPlace {
  int32_t position;
  int32_t page;
  int32_t span;  // In BatchView::spans.
  RopeIndex rope;
};

struct alignas(16) SpanPlace {
  int32_t row, position, tokens;
  // Page p of the sequence is BatchView::pages[table + p].
  int32_t page_table;    // For BatchSpan::pages.
  int32_t window_table;  // For BatchSpan::window_pages.
  int32_t state;
  int32_t first_checkpoint, end_checkpoint;  // In BatchView::checkpoints.
  int32_t log_slot;                          // BatchSpan::slot
  int32_t drafts;
  int32_t accepted_drafts;  // What BatchSpan::accepted held.
};

// Some consecutive queries of a span, and the pages that they attend to, for each KV head.
struct alignas(16) QueryTile {
  int32_t span_row;       // The row of the span's first token,
  int32_t span_position;  // and its position.
  int32_t length;         // Keys from here on are not written.
  int32_t first_query;
  int32_t queries;
  int32_t page_table;  // Where the span's pages start in BatchView::pages.
  int32_t begin, end;  // Key tiles. In BatchView::split_kv: its range of BatchView::splits.
  int32_t sees_to;     // In a bidirectional run: its end. Otherwise 0.
};

struct BatchView {
  HeadShape shape;
  const RowPlace* rows = nullptr;
  const SpanPlace* spans = nullptr;
  const StateCheckpoint* checkpoints = nullptr;
  const int32_t* pages = nullptr;
  // A replayed graph cannot know how a ragged decode batch divides its rows. So such a batch ends
  // with spans of no tokens, which kernels must skip, and `longest_span` is only a bound.
  int span_count = 0;
  int longest_span = 0;  // In tokens.
  // In tokens. A replayed graph keeps the value that it was captured with, so in decode
  // this is the most that the batch's limits allow.
  int longest_sequence = 0;

  // Prefill tiles, each with all the keys that it can see; the longest come first.
  const QueryTile* prefill = nullptr;
  const QueryTile* host_prefill = nullptr;  // The same in host memory.
  int prefill_count = 0;

  // Split-KV tiles, each of one row. They are too few to fill the card, so their keys are split and
  // the partial results merged.
  const QueryTile* split_kv = nullptr;
  int split_kv_count = 0;
  int split_kv_queries = 0;  // The most in one split-KV tile.
  // The splits, and then empty tiles up to possible_splits() + split_blocks. Block b takes every
  // split_blocks-th from b on, up to an empty one, so the grid depends on split_kv_count alone and
  // a graph can be replayed. See also packs_rows().
  const QueryTile* splits = nullptr;
  int split_blocks = 0;  // For each KV head.
  int max_splits = 0;    // Of one tile.
  int min_split_pages = 1;
  float* partial = nullptr;  // [split, kv_head, split_kv_queries, partial_floats]

  constexpr int group() const { return shape.heads / shape.kv_heads; }
  // The split-KV tiles of one row.
  constexpr int row_tiles() const { return (group() + kSplitKvQueries - 1) / kSplitKvQueries; }
  constexpr int table_of(const SpanPlace& span) const {
    return shape.window > 0 ? span.window_table : span.page_table;
  }
  constexpr int first_page(int position) const {
    return first_key(position, shape.window) / kPageTokens;
  }
  constexpr int pages_seen(int position) const {
    return position / kPageTokens + 1 - first_page(position);
  }
  // A row's keys are split as if it were alone, so that its neighbours cannot change its bits.
  constexpr int splits_at(int position) const {
    const int pages = pages_seen(position);
    const int each = (pages + max_splits - 1) / max_splits;
    const int longest = each > min_split_pages ? each : min_split_pages;
    return (pages + longest - 1) / longest;
  }
  // A span's rows that see the same pages share their reads. Their queries are packed into the
  // splits of the first of those rows, and the others' splits are skipped: they have -1 queries.
  // Each row's partial results still go where its own splits would put them.
  constexpr bool packs_rows() const { return longest_span > 1 && group() < kSplitKvQueries; }
  constexpr int possible_splits() const { return split_kv_count * max_splits; }
  constexpr bool has_block_for_each_split() const { return split_blocks >= possible_splits(); }
};

}  // namespace tessera::gpu
